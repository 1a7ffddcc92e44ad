//! Kills nodes of every role again and again, and checks that training ends with the same bits.

use gradmill::{Config, NodeId, Role};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rustix::process::{Pid, Signal};

use crate::support::*;

const KILLS: usize = 20;

fn train(epochs: u32, config: &Config) -> Process {
    gradmill(&["train", "--seed=5", "--json", &format!("--epochs={epochs}")], config)
}

/// Kills nodes during a training, and returns its report. If the training is too short for all
/// kills, the error is the number of kills that it had time for.
fn disturbed(epochs: u32) -> Result<serde_json::Value, u32> {
    let mut job =
        Job::new(2, 3).with("GRADMILL_REPLICAS", 2).with("GRADMILL_ON_WORKER_LOSS", "wait").start();
    let mut workers = [0, 1].map(|rank| train(epochs, &job.worker_config(rank)));
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let mut roles = Vec::from_iter(
        [Role::Worker, Role::Server, Role::Scheduler].into_iter().cycle().take(KILLS),
    );
    roles.shuffle(&mut rng);
    for (kills, role) in (0..).zip(roles) {
        // Every worker has taken part in any epoch that ends from now on.
        let seen = workers[0].stderr().matches("epoch").count();
        let is_over = |log: &str| {
            log.contains(&format!("epoch {}/", epochs * 3 / 4))
                || log.contains(&format!("epoch {epochs}/"))
        };
        let log = eventually("an epoch", || {
            Some(workers[0].stderr())
                .filter(|log| log.matches("epoch").count() > seen + 1 || is_over(log))
        });
        if is_over(&log) {
            return Err(kills);
        }
        match role {
            Role::Worker => {
                let rank = rng.random_range(0..2);
                workers[rank].kill();
                workers[rank] = train(epochs, &job.worker_config(rank as u32));
            }
            Role::Server => job.restart(NodeId::server(rng.random_range(0..3))),
            Role::Scheduler => job.restart(NodeId::SCHEDULER),
        }
        job.await_repair();
    }
    workers[0].await_last_epoch(epochs);
    workers[1].success();
    job.expect_success();
    Ok(workers[0].json())
}

#[test]
fn twenty_kills_of_any_role_change_no_bit() {
    // Rounds go on during repairs, so a fast machine needs a longer training.
    let mut epochs = 100;
    let report = loop {
        match disturbed(epochs) {
            Ok(report) => break report,
            Err(kills) => epochs = epochs * (KILLS as u32 + 5) / kills.max(2),
        }
    };
    let mut calm = train(epochs, &Config::default());
    calm.await_last_epoch(epochs);
    let calm = calm.json();
    println!("{epochs} epochs: {report}");
    for field in ["weights_sha256", "test_accuracy", "rounds"] {
        assert_eq!(report[field], calm[field]);
    }
}

#[test]
fn launch_restarts_what_dies() {
    let job = Job::new(2, 2).with("GRADMILL_TOKEN", "secret").with("GRADMILL_REPLICAS", 2);
    let endless =
        ["launch", "--restart", "--", env!("CARGO_BIN_EXE_gradmill"), "train", "--epochs=1000000"];
    let mut launcher = gradmill(&endless, &job.config);
    launcher.await_log("epoch 2/");
    let pid_of = |status: &serde_json::Value, index: usize| {
        let process = status["members"][index]["process"].as_str()?;
        Pid::from_raw(process.split(' ').nth(1)?.parse().ok()?)
            .filter(|_| status["members"][index]["state"] == "alive")
    };
    for (index, node) in [(1, "server 1"), (2, "worker 0"), (0, "server 0")] {
        let victim = pid_of(&job.await_status(|_| true), index).unwrap();
        rustix::process::kill_process(victim, Signal::KILL).unwrap();
        launcher.await_log(&format!("{node} was killed by signal 9; restarting it"));
        job.await_status(|status| {
            status["replicas_missing"] == 0
                && pid_of(status, index).is_some_and(|pid| pid != victim)
        });
    }
    launcher.await_more_epochs();
    launcher.signal(Signal::TERM);
    assert_eq!(launcher.wait().code(), Some(143));
}

#[test]
fn launch_gives_up_on_a_worker_that_keeps_failing() {
    let mut launcher =
        gradmill(&["launch", "-n1", "--restart", "--", "sh", "-c", "exit 7"], &Config::default());
    assert_eq!(launcher.wait().code(), Some(7));
    assert_eq!(
        launcher.stderr().matches("worker 0 exited with status 7; restarting it").count(),
        3
    );
}

#[test]
fn launch_does_not_wait_for_a_restarted_worker_that_the_job_has_ended_without() {
    let folder = tempfile::tempdir().unwrap();
    // Worker 1 joins with a different seed, which makes it fail. Its replacement sleeps and never
    // joins.
    let script = r#"[ $RANK = 1 ] && ! mkdir "$1/once" && exec sleep 1000; exec "$0" train --epochs 2 --seed $RANK"#;
    let command =
        ["sh", "-c", script, env!("CARGO_BIN_EXE_gradmill"), folder.path().to_str().unwrap()];
    let launch = ["launch", "-n2", "--restart", "--on-worker-loss=continue", "--"];
    let mut launcher = gradmill(&[&launch[..], &command].concat(), &Config::default());
    assert_mentions(launcher.success(), &["[worker 0] test accuracy"]);
}

#[test]
fn launch_lets_the_others_finish_when_a_worker_fails_after_leaving() {
    let script = r#""$0" train --epochs 1; [ $RANK = 0 ] || exit 5; echo finished"#;
    let launch =
        ["launch", "-n2", "--restart", "--", "sh", "-c", script, env!("CARGO_BIN_EXE_gradmill")];
    let mut launcher = gradmill(&launch, &Config::default());
    assert_eq!(launcher.wait().code(), Some(5));
    assert_mentions(
        launcher.stderr() + &launcher.stdout(),
        &["after it had left the job", "finished"],
    );
}
