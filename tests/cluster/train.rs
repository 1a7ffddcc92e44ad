//! Tests `gradmill train` and `gradmill bench`.

use gradmill::Config;

use crate::support::*;

fn run(line: &str) -> Process {
    gradmill(&line.split(' ').collect::<Vec<_>>(), &Config::default())
}

#[test]
fn the_default_training_learns_the_digits() {
    let report = run("train --json").json();
    assert!(report["test_accuracy"].as_f64().unwrap() >= 0.95, "{report}");
    assert_eq!([&report["workers"], &report["servers"], &report["test_examples"]], [2, 2, 359]);
}

#[test]
fn the_weights_depend_on_the_seed_but_not_on_the_run_or_the_servers() {
    let hash = |more| {
        run(&format!("train -n 3 --epochs 2 --json {more}")).json()["weights_sha256"].clone()
    };
    let first = hash("-s 1");
    assert_eq!(first.as_str().unwrap().len(), 64);
    for servers in ["-s 1", "-s 2", "-s 3"] {
        assert_eq!(hash(servers), first);
    }
    assert_ne!(hash("--seed 1"), first);
}

#[test]
fn with_parts_the_weights_do_not_depend_on_the_workers() {
    for model in ["mlp", "logistic"] {
        let train =
            |size| run(&format!("train --model {model} --parts 5 --epochs 2 --json {size}")).json();
        let (alone, many) = (train("-n 1 -s 1"), train("-n 7 -s 2"));
        assert_eq!(alone["weights_sha256"], many["weights_sha256"]);
        assert_eq!(alone["train_loss"], many["train_loss"]);
    }
    assert_mentions(run("train -n 1 --max-workers 2").failure(), &["give --parts"]);
}

#[test]
fn logistic_regression_learns_the_digits_alike_on_any_number_of_servers() {
    let train = |more| run(&format!("train --model logistic --epochs 5 --json {more}")).json();
    let report = train("-s 1");
    assert!(report["test_accuracy"].as_f64().unwrap() >= 0.93, "{report}");
    assert_eq!(train("-s 3")["weights_sha256"], report["weights_sha256"]);
    assert!(train("--l1 1000")["test_accuracy"].as_f64().unwrap() < 0.2);
    assert_mentions(run("train --l2 1").failure(), &["--model logistic"]);
}

#[test]
fn blank_flags_count_as_unset() {
    assert_eq!(
        run("train --epochs 1 --json --role= --root-uri= --root-port= --token=").json()["workers"],
        2
    );
}

#[test]
fn one_command_line_serves_every_role() {
    let job = Job::new(2, 1);
    let start = |role| {
        gradmill(&["train", "--epochs", "2", "--json"], &job.config.clone().with("DMLC_ROLE", role))
    };
    let output = ["worker", "server", "worker", "scheduler"]
        .map(start)
        .each_mut()
        .map(Process::success)
        .concat();
    let by_hand: serde_json::Value = serde_json::from_str(&output).unwrap();
    assert_eq!(by_hand["weights_sha256"], run("train --epochs 2 --json").json()["weights_sha256"]);
}

#[test]
fn a_users_file_trains_even_with_more_workers_than_rows_and_a_broken_one_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my $rows.txt");
    let train = || {
        gradmill(
            &["train", "-n", "5", "-s", "1", "--json", "--data", path.to_str().unwrap()],
            &Config::default(),
        )
    };
    assert_mentions(train().failure(), &["my $rows.txt", "No such file"]);

    let rows = "+1 0:1\r\n-1 1:1 # no\r\n+1 0:2\r\n-1 1:2\r\n+1 0:2\r\n";
    std::fs::write(&path, rows).unwrap();
    assert_eq!(train().json()["test_accuracy"], 1.0);
    std::fs::write(&path, format!("{rows}1 2;5\n")).unwrap();
    let error = train().failure();
    assert_mentions(&error, &["my $rows.txt:6:", "2;5"]);
    assert_eq!(error.lines().count(), 1);
}

#[test]
fn each_benchmark_moves_its_workload() {
    for (workload, tensors, bytes) in [
        ("resnet50", 161, 102_228_128),
        ("many", 1000, 4_096_000),
        ("tiny", 1, 1024),
        ("sparse", 1, 2 << 20),
    ] {
        let report = run(&format!("bench {workload} --steps 1 --json")).json();
        assert_eq!([&report["tensors"], &report["bytes"]], [tensors, bytes]);
        assert!(report["median_ms"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn a_resumed_training_ends_with_the_same_weights() {
    for model in ["mlp", "logistic"] {
        let folder = tempfile::tempdir().unwrap();
        let train = |more: &str| {
            let line = format!("train --model {model} --epochs 3 --json --resume {more}");
            let config = Config::default().with("GRADMILL_CHECKPOINT_DIR", folder.path().display());
            gradmill(&Vec::from_iter(line.split_whitespace()), &config)
        };
        let whole = train("--checkpoint-every 14").json();
        let mut resumed = train("-s 3");
        assert_eq!(resumed.json()["weights_sha256"], whole["weights_sha256"]);
        assert_mentions(resumed.stderr(), &["starting at round 28"]);
        let loss = |report: &serde_json::Value| report["train_loss"].as_f64().unwrap();
        assert!((loss(&train("").json()) - loss(&whole)).abs() < 1e-9);
        assert_mentions(
            train("--seed 1").failure(),
            &["--seed differs from that of the checkpoint"],
        );
    }
}
