//! Tests metrics and logs. The Python tests cover the status page and `promtool`.

use std::io::{Read, Write};
use std::net::TcpStream;

use gradmill::{InitOptions, Mode};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const BEARER: &str = "Bearer secret";

/// Makes an HTTP request, and returns the whole response with its headers.
fn get(address: &str, path: &str, authorization: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\nauthorization: {authorization}\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).map(|_| response).unwrap()
}

fn http_address(node: &Process) -> String {
    node.await_log(" at http");
    node.stderr().split("://").nth(1).unwrap().split('/').next().unwrap().into()
}

fn watched(job: Job) -> Job {
    job.with("GRADMILL_HTTP", "127.0.0.1:0")
        .with("GRADMILL_TOKEN", "secret")
        .with("PS_HEARTBEAT_INTERVAL", 0.1)
        .start()
}

fn metric(node: &Process, series: &str) -> Option<f64> {
    let text = get(&http_address(node), "/metrics", BEARER);
    let series = format!("gradmill_{series} ");
    text.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
}

#[track_caller]
fn await_metric(node: &Process, series: &str, wanted: impl Fn(f64) -> bool) {
    eventually(series, || metric(node, series).filter(|&value| wanted(value)));
}

fn of_server(name: &str) -> String {
    format!(r#"{name}{{rank="0",role="server"}}"#)
}

#[test]
fn metrics_count_what_the_job_did_on_the_scheduler_and_on_the_node() {
    let mut job = watched(Job::new(1, 1).with("GRADMILL_DEVICE", "cpu"));
    let kv = job.worker(0, |kv| kv).join();
    let ones = filled(1000, 1.0);
    kv.init(["a", "b"], [&ones, &ones]).unwrap();
    for key in ["a", "b"].repeat(5) {
        kv.pushpull(key, &ones, &ones).unwrap();
    }
    for (name, expected) in [
        ("rounds_total", 5),
        ("round_seconds_count", 10),
        ("update_seconds_count", 10),
        ("received_bytes_total", 12 * 4000),
        ("sent_bytes_total", 10 * 4000),
        ("stored_bytes", 2 * 4000),
    ] {
        for node in &job.nodes {
            await_metric(node, &of_server(name), |value| value == expected as f64);
        }
    }
    for (name, expected) in
        [("call_seconds_count", 10.0), ("sent_bytes_total", 48e3), ("received_bytes_total", 40e3)]
    {
        await_metric(&job.nodes[0], &format!(r#"{name}{{rank="0",role="worker"}}"#), |value| {
            value == expected
        });
    }
    kv.close().unwrap();
    job.expect_success();
}

#[test]
fn a_wait_is_held_against_the_worker_that_is_late_while_it_lasts() {
    for mode in [Mode::Sync, Mode::Stale(0)] {
        let mut job = watched(Job::new(2, 1));
        let start = |rank| {
            job.worker(rank, move |kv| {
                kv.init_with("w", &array(&[0.0]), InitOptions::new().mode(mode))
                    .map(|()| kv)
                    .unwrap()
            })
        };
        let [early, late] = [0, 1].map(start).map(Running::join);
        let step = |kv: gradmill::KVStore| {
            Running::start(move || {
                kv.pushpull("w", &array(&[1.0]), &array(&[0.0])).and_then(|_| kv.close()).unwrap()
            })
        };
        let awaited = |rank| {
            format!(r#"worker_awaited_seconds_total{{rank="0",role="server",worker="{rank}"}}"#)
        };
        let early = step(early);
        await_metric(&job.nodes[0], &awaited(1), |seconds| seconds > 0.2);
        assert_eq!(metric(&job.nodes[0], &awaited(0)), Some(0.0));
        step(late).join();
        early.join();
        job.expect_success();
    }
}

#[test]
fn staleness_counts_the_updates_that_a_push_has_missed() {
    let job = watched(Job::new(2, 1));
    let start = |rank| {
        job.worker(rank, |kv| {
            kv.init_with("w", &array(&[0.0]), InitOptions::new().mode(Mode::Async))
                .map(|()| kv)
                .unwrap()
        })
    };
    let [slow, fast] = [0, 1].map(start).map(Running::join);
    let one = array(&[1.0]);
    first(&slow, "w");
    for kv in [&fast, &fast, &fast, &slow] {
        kv.pushpull("w", &one, &one).unwrap();
    }
    // The fast worker's first push follows no pull, so it has no staleness to record.
    await_metric(&job.nodes[0], &of_server("staleness_updates_count"), |count| count == 3.0);
    assert_eq!(metric(&job.nodes[0], &of_server("staleness_updates_sum")), Some(3.0));
}

#[test]
fn a_lost_server_shows_as_missing_replicas() {
    let mut job = watched(Job::new(1, 2).with("GRADMILL_REPLICAS", 2));
    let _kv = job.worker(0, |kv| kv).join();
    let missing = r#"replicas_missing{rank="0",role="scheduler"}"#;
    assert_eq!(metric(&job.nodes[0], missing), Some(0.0));
    job.nodes[1].kill();
    await_metric(&job.nodes[0], missing, |shares| shares == 2.0);
    assert_eq!(metric(&job.nodes[0], &of_server("node_up")), Some(0.0));
}

#[test]
fn every_path_needs_the_token() {
    let job = watched(Job::new(1, 1));
    let address = http_address(&job.nodes[0]);
    for path in ["/", "/metrics", "/page.json"] {
        // The passwords are "guess" and "secret".
        for (offered, status) in [
            ("", 401),
            ("Bearer guess", 401),
            ("Basic bWU6Z3Vlc3M=", 401),
            ("Basic ?", 401),
            (BEARER, 200),
            ("Basic bWU6c2VjcmV0", 200),
        ] {
            assert_mentions(get(&address, path, offered), &[&format!("HTTP/1.0 {status}")]);
        }
    }
    assert_mentions(get(&address, "/other", BEARER), &["404"]);

    let second = Job::new(1, 1).with("GRADMILL_HTTP", &address);
    assert_mentions(
        gradmill(&["scheduler"], &second.config).failure(),
        &["GRADMILL_HTTP", &address],
    );
}

#[test]
fn every_line_of_a_json_log_is_an_object_with_role_and_rank_and_without_the_token() {
    let job = Job::new(2, 1)
        .with("GRADMILL_LOG_FORMAT", "json")
        .with("PS_VERBOSE", 2)
        .with("GRADMILL_TOKEN", "hunter2");
    let mut nodes = [
        &["scheduler"][..],
        &["server"],
        &["train", "--epochs", "1000000"],
        &["train", "--epochs", "1000000", "--worker-id", "0"],
    ]
    .map(|arguments| gradmill(arguments, &job.config));
    nodes[3].await_log("epoch 1/");
    nodes[3].signal(Signal::TERM);
    for (node, (role, rank)) in
        nodes.iter_mut().zip([("scheduler", None), ("server", Some(0)), ("worker", Some(1))])
    {
        let log = node.failure();
        let lines = Vec::from_iter(
            log.lines().map(|line| serde_json::from_str::<Value>(line).expect(line)),
        );
        assert!(lines.iter().all(|line| line["role"] == role) && !log.contains("hunter2"), "{log}");
        let error = lines.iter().find(|line| line["level"] == "error").unwrap();
        assert_eq!(error["rank"].as_u64(), rank);
        assert_mentions(&error["message"], &["worker 0 gave up"]);
    }
}

#[test]
fn under_launch_what_a_program_writes_itself_becomes_json_too() {
    let config = gradmill::Config::from_vars([("GRADMILL_LOG_FORMAT", "json")]);
    let log =
        gradmill(&["launch", "-n1", "--", "sh", "-c", "echo oops >&2; exit 1"], &config).failure();
    let lines =
        Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).expect(line)));
    let own = lines.iter().find(|line| line["message"] == "oops").unwrap();
    assert_eq!((own["role"].as_str(), own["rank"].as_u64()), (Some("worker"), Some(0)));
    assert!(lines.iter().any(|line| line["role"] == "launcher"));
}

#[test]
fn a_wait_at_a_barrier_counts_and_the_page_learns_how_the_job_ends() {
    let job = watched(Job::new(2, 1));
    let [early, late] = [0, 1].map(|rank| job.worker(rank, |kv| kv)).map(Running::join);
    let _waiting = early.barrier_async();
    let awaited = |rank| {
        format!(r#"worker_awaited_seconds_total{{rank="0",role="scheduler",worker="{rank}"}}"#)
    };
    await_metric(&job.nodes[0], &awaited(1), |seconds| seconds > 0.2);
    assert_eq!(metric(&job.nodes[0], &awaited(0)), Some(0.0));

    let address = http_address(&job.nodes[0]);
    // The scheduler lingers after the job's end only if a status page has been open.
    assert!(!get(&address, "/next.json", BEARER).contains("failed"));
    let page = Running::start(move || {
        eventually("the end", || {
            Some(get(&address, "/next.json", BEARER)).filter(|text| text.contains("failed"))
        })
    });
    late.abort("enough");
    assert_mentions(page.join(), &["worker 1 gave up: enough"]);
}

#[test]
fn a_server_that_keeps_its_workers_waiting_is_named() {
    let job = watched(Job::new(1, 2));
    let kv = job.worker(0, |kv| kv).join();
    let ones = filled(1 << 19, 1.0);
    kv.init("w", &ones).unwrap();
    let address = http_address(&job.nodes[0]);
    eventually("its name", || {
        job.nodes[2].signal(Signal::STOP);
        let pending = kv.pushpull_async("w", &ones, &ones).unwrap();
        // The other server answers meanwhile.
        let page = get(&address, "/next.json", BEARER);
        job.nodes[2].signal(Signal::CONT);
        pending.wait().unwrap();
        page.contains(r#""straggler":{"role":"server","rank":1}"#).then_some(())
    });
}

#[test]
fn a_text_log_names_its_node() {
    let mut job = watched(Job::new(1, 1));
    job.run(|_| ());
    assert_mentions(
        job.nodes[0].stderr(),
        &["INFO scheduler: the status page is at http://127.0.0.1:"],
    );
}
