//! Tests TLS on every kind of connection.

use gradmill::{KVStore, Reader};

use crate::support::*;

fn sum_of_ones(kv: &KVStore) -> Vec<f32> {
    let ones = filled(600_000, 1.0);
    kv.init("w", &ones).and_then(|()| kv.pushpull("w", &ones, &ones)).unwrap();
    values(&ones)
}

#[test]
fn every_link_takes_mutual_tls_and_strangers_do_the_job_no_harm() {
    let [ours, foreign] = ["gradmill"; 2].map(Credentials::for_name);
    let job = Job::new(1, 2)
        .with("GRADMILL_REPLICAS", 2)
        .with("GRADMILL_TRANSPORT", "grpc")
        .with("GRADMILL_CONNECTIONS", 2);
    let (job, plain) = ours.secure(job);
    let mut job = job.with("GRADMILL_TLS_NAME", "gradmill").with("GRADMILL_TLS_MUTUAL", 1).start();
    let kv = job.worker(0, |kv| kv).join();

    let trusting = ours.add_to(&plain, &["CA"]).with("GRADMILL_TLS_NAME", "gradmill");
    let status = job.await_status(|status| status["phase"] == "running");
    let server = status["members"][0]["address"].as_str().unwrap();
    for (stranger, cause) in [
        (plain.clone(), "needs TLS"),
        (trusting.clone(), "CertificateRequired"),
        (foreign.add_to(&trusting, &["CERT", "KEY"]), "received fatal alert"),
        (foreign.add_to(&job.config, &["CA"]), "invalid peer certificate"),
        (job.config.clone().with("GRADMILL_TLS_NAME", ""), "not valid for name"),
    ] {
        assert_refused(Reader::connect_with(&stranger), &[cause]);
        // Over plain text, a server answers that it has no such method before it checks for TLS.
        let at_server = stranger.with("DMLC_PS_ROOT_PORT", server.rsplit(':').next().unwrap());
        if cause != "needs TLS" {
            assert_mentions(gradmill(&["status"], &at_server).failure(), &[cause]);
        }
    }
    gradmill(&["health", server], &plain).success();

    assert_eq!(sum_of_ones(&kv), vec![1.0; 600_000]);
    kv.close().unwrap();
    job.expect_success();
}

#[test]
fn without_mutual_tls_a_worker_needs_only_the_authority() {
    let ours = Credentials::for_name("127.0.0.1");
    let (job, plain) = ours.secure(Job::new(2, 1).with("GRADMILL_TRANSPORT", "grpc"));
    let mut job = job.start();
    job.config = ours.add_to(&plain, &["CA"]);
    assert_eq!(job.run(sum_of_ones), vec![vec![2.0; 600_000]; 2]);
}

#[test]
fn settings_that_would_leave_a_link_open_are_refused() {
    let [ours, foreign] = ["127.0.0.1"; 2].map(Credentials::for_name);
    let job = Job::new(1, 1).start();
    job.await_status(|_| true);
    let whole = ours.add_to(&job.config, &["CA", "CERT", "KEY"]);
    for (config, cause) in [
        (ours.add_to(&job.config, &["CA"]), "GRADMILL_TLS_CERT"),
        (ours.add_to(&job.config, &["CERT", "KEY"]), "GRADMILL_TLS_CA"),
        (ours.add_to(&job.config, &["CA", "CERT"]), "GRADMILL_TLS_KEY"),
        (job.config.clone().with("GRADMILL_TLS_MUTUAL", 1), "GRADMILL_TLS_CA"),
        (foreign.add_to(&whole, &["KEY"]), "cannot be used with GRADMILL_TLS_CERT"),
        (whole.clone().with("GRADMILL_TLS_CA", "/dev/null"), "no certificate"),
        (whole, "does not speak TLS"),
    ] {
        assert_mentions(gradmill(&["server"], &config).failure(), &[cause]);
    }
}
