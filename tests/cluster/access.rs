//! Tests the addresses on which nodes listen, and which peers they admit.

use gradmill::KVStore;

use crate::support::*;

#[test]
fn a_node_without_the_token_is_refused() {
    let mut job = Job::new(1, 1).with("GRADMILL_TOKEN", "secret").start();
    for token in ["", "guess"] {
        let config = job.config.clone().with("GRADMILL_TOKEN", token);
        assert_refused(KVStore::create_with("dist_sync", &config), &["refused", "GRADMILL_TOKEN"]);
        assert_mentions(gradmill(&["status"], &config).failure(), &["GRADMILL_TOKEN"]);
    }
    assert_eq!(job.run(|kv| kv.rank()), [0]);
}

#[test]
fn a_token_file_is_read_however_it_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut job = Job::new(1, 1).with("GRADMILL_TOKEN", "secret").start();
    job.await_status(|_| true);
    let config = job
        .config
        .clone()
        .with("GRADMILL_TOKEN", "")
        .with("GRADMILL_TOKEN_FILE", file.path().display());
    let status = |content: &[u8]| {
        std::fs::write(&file, content).map(|()| gradmill(&["status"], &config)).unwrap()
    };
    for content in ["secret", "secret\n", "\u{feff}secret \r\n\r\n"] {
        status(content.as_bytes()).success();
    }
    for content in [&b"\n"[..], b"secret\nmore", b"\xff\xfes\0", &[b's'; 5000]] {
        let error = status(content).failure();
        assert!(error.contains("GRADMILL_TOKEN_FILE") && !error.contains("secret"), "{error}");
    }
    job.run(|_| ());
}

#[test]
fn a_job_on_loopback_listens_on_loopback_only() {
    let job = Job::new(1, 1).start();
    let status = job.await_status(|status| status["members"][0]["state"] == "alive");
    let server = status["members"][0]["address"].as_str().unwrap();
    let sockets = ["tcp", "tcp6"]
        .map(|file| std::fs::read_to_string(format!("/proc/net/{file}")).unwrap_or_default())
        .concat();
    for port in [job.port.number, server.strip_prefix("127.0.0.1:").unwrap().parse().unwrap()] {
        let rows = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let listening =
            rows.filter(|row| row[3] == "0A" && row[1].ends_with(&format!(":{port:04X}")));
        assert_eq!(
            listening.map(|row| row[1]).collect::<Vec<_>>(),
            [format!("0100007F:{port:04X}")]
        );
    }
}

#[test]
fn a_scheduler_whose_name_is_no_local_address_listens_everywhere_but_only_with_a_token() {
    // The address is reserved for documentation. The name has a label that is too long, so the
    // resolver refuses it without a query. Neither is ever dialled.
    for service in ["203.0.113.7".to_string(), "service-".repeat(10)] {
        let mut job = Job::new(1, 1);
        let own = |job: &Job| job.config.clone().with("DMLC_PS_ROOT_URI", &service);
        assert_mentions(
            gradmill(&["scheduler"], &own(&job)).failure(),
            &["GRADMILL_TOKEN", &service],
        );

        // The other nodes dial the scheduler on loopback, as if a service had routed them there.
        job = job.with("GRADMILL_TOKEN", "secret");
        job.nodes
            .extend([gradmill(&["scheduler"], &own(&job)), gradmill(&["server"], &job.config)]);
        assert_eq!(
            job.run(|kv| kv.init("w", &array(&[3.0])).map(|()| first(kv, "w")).unwrap()),
            [3.0]
        );
    }
}
