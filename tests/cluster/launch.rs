//! `gradmill launch`.

use gradmill::Config;
use rustix::process::Signal;

use crate::support::*;

fn launch(workers: &str, script: &str) -> Process {
    let arguments = [
        "launch",
        "-n",
        workers,
        "-s",
        "1",
        "--",
        "sh",
        "-c",
        script,
        env!("CARGO_BIN_EXE_gradmill"),
    ];
    gradmill(&arguments, &Config::from_vars([("DMLC_WORKER_ID", 9), ("PORT", 1)]))
}

/// Prints the ids of the launcher's children, and of a descendant that has left its group.
const SHOW_PROCESSES: &str = r#"
    setsid sleep 1000 &
    echo pids $! $(grep -ls "^PPid:.$PPID$" /proc/[0-9]*/status | cut -d/ -f3)
"#;

fn await_processes(launcher: &Process, workers: usize) -> Vec<String> {
    let output = eventually("the workers to start", || {
        Some(launcher.stdout()).filter(|out| out.lines().count() == workers)
    });
    output
        .lines()
        .flat_map(|line| line.split_once("pids ").unwrap().1.split(' '))
        .map(String::from)
        .collect()
}

fn is_alive(pid: &String) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("zombie"))
}

#[test]
fn workers_get_their_ranks_and_their_output_is_prefixed() {
    let script = r#"echo $RANK $LOCAL_RANK $WORLD_SIZE ${#GRADMILL_TOKEN}; printf late >&2; exec "$0" bench tiny --steps 1"#;
    let mut launcher = launch("2", script);
    assert_mentions(
        launcher.success(),
        &["[worker 0] 0 0 2 32\n", "[worker 1] 1 1 2 32\n", "[worker 0] median step"],
    );
    assert_mentions(launcher.stderr(), &["[worker 1] late"]);
}

#[test]
fn workers_that_never_join_do_not_keep_the_job_waiting() {
    assert_eq!(launch("1", "echo done").success(), "[worker 0] done\n");
}

#[test]
fn the_first_failure_stops_everything() {
    let mut launcher =
        launch("2", &format!("[ $RANK = 0 ] && exec sleep 1000; {SHOW_PROCESSES} exit 7"));
    let processes = await_processes(&launcher, 1);
    assert_eq!(launcher.wait().code(), Some(7));
    assert_mentions(launcher.stderr(), &["worker 1 exited with status 7"]);
    assert_eq!((processes.len(), processes.iter().any(is_alive)), (5, false));
}

#[test]
fn an_interrupt_stops_even_workers_that_ignore_it() {
    let mut launcher = launch("2", &format!("trap '' INT TERM; {SHOW_PROCESSES} wait"));
    let processes = await_processes(&launcher, 2);
    assert!(processes.iter().all(is_alive));
    launcher.signal(Signal::INT);
    assert_eq!(launcher.wait().code(), Some(130));
    assert!(!processes.iter().any(is_alive));
}

#[test]
fn nodes_do_not_outlive_a_killed_launcher() {
    let launcher = launch(
        "1",
        &format!("{} exec sleep 1000", SHOW_PROCESSES.replace("setsid sleep 1000", "true")),
    );
    let processes = await_processes(&launcher, 1);
    launcher.signal(Signal::KILL);
    eventually("the nodes to die", || (!processes.iter().any(is_alive)).then_some(()));
}

#[test]
fn a_command_that_cannot_start_is_named() {
    let error =
        gradmill(&["launch", "-n", "1", "--", "no such program"], &Config::default()).failure();
    assert_mentions(error, &["cannot start \"no such program\" as worker 0"]);
}
