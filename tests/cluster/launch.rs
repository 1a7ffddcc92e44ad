//! Tests `gradmill launch`.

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

/// Prints the ids of the launcher's children (the nodes and the watchdog),
/// and of a descendant that has left its group.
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
    assert_eq!((processes.len(), processes.iter().any(is_alive)), (6, false));
}

#[test]
fn an_interrupt_stops_even_workers_that_ignore_it() {
    for (signal, code, trap) in [(Signal::INT, 130, "trap '' INT TERM"), (Signal::QUIT, 131, ":")] {
        let mut launcher = launch("2", &format!("{trap}; {SHOW_PROCESSES} wait"));
        let processes = await_processes(&launcher, 2);
        assert!(processes.iter().all(is_alive));
        launcher.signal(signal);
        assert_eq!(launcher.wait().code(), Some(code));
        assert!(!processes.iter().any(is_alive));
    }
}

#[test]
fn a_worker_behind_a_wrapper_has_time_to_save_its_work() {
    let mut launcher = launch(
        "1",
        r#"sh -c 'trap "sleep 0.3; echo saved; exit" TERM; echo ready >&2; sleep 1000 & wait' & wait"#,
    );
    launcher.await_log("ready");
    launcher.signal(Signal::TERM);
    assert_eq!(
        (launcher.wait().code(), launcher.stdout()),
        (Some(143), "[worker 0] saved\n".into())
    );
}

#[test]
fn a_reader_that_stalls_does_not_keep_the_launcher_from_stopping() {
    // The worker fills the pipe, which nobody reads, and then signals the launcher.
    let script = r#"{ "$0" launch -n 1 -- sh -c 'timeout 1 yes; kill $PPID; sleep 1000' 2>&1; echo code $? >&2; } | sleep 1000 &
        trap 'kill $!' TERM; wait"#;
    let mut shell =
        Process::start("sh", &["-c", script, env!("CARGO_BIN_EXE_gradmill")], &Config::default());
    shell.await_log("code 143");
    shell.signal(Signal::TERM);
    shell.wait();
}

#[test]
fn the_cause_of_a_failure_is_named_though_the_other_nodes_exit_first() {
    // Worker 1 fails because its seed differs, and is slow to exit.
    let mut launcher = launch(
        "2",
        r#""$0" train --seed $RANK || { [ $RANK = 0 ] && exit 1; sleep 1; echo last words; exit 7; }"#,
    );
    assert_eq!(launcher.wait().code(), Some(7));
    assert_mentions(
        launcher.stderr(),
        &["--seed differs", "[launch] worker 1 exited with status 7"],
    );
    assert_eq!(launcher.stdout(), "[worker 1] last words\n");
}

#[test]
fn a_worker_that_ends_without_joining_fails_those_that_wait_for_it() {
    let error = launch("2", r#"[ $RANK = 1 ] || exec "$0" train"#).failure();
    assert_mentions(error, &["worker 1 exited without joining"]);
}

#[test]
fn no_descendant_outlives_a_killed_launcher() {
    let launcher = launch("1", &format!("{SHOW_PROCESSES} exec sleep 1000"));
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

#[test]
fn each_job_gets_a_name_and_the_variables_of_torchrun() {
    let show = "echo $GRADMILL_JOB $MASTER_ADDR $MASTER_PORT ${OMP_NUM_THREADS:-unset}";
    let words = |variables: &[&str], workers| {
        let launch = [env!("CARGO_BIN_EXE_gradmill"), "launch", "-n", workers, "sh", "-c", show];
        let arguments = [&["-u", "OMP_NUM_THREADS"], variables, &launch].concat();
        let output = Process::start("env", &arguments, &Config::default()).success();
        let mut lines = Vec::from_iter(output.lines().map(|line| line.split_once("] ").unwrap().1));
        lines.dedup();
        assert_eq!(lines.len(), 1, "{output}");
        Vec::from_iter(lines[0].split(' ').map(String::from))
    };
    let (two, one) = (words(&[], "2"), words(&[], "1"));
    assert_ne!(two[0], one[0]);
    assert!(two[2].parse::<u16>().is_ok());
    assert_eq!([&two[1], &two[3], &one[3]], ["127.0.0.1", "1", "unset"]);
    assert_eq!(words(&["MASTER_PORT=7", "OMP_NUM_THREADS=3"], "2")[2..], ["7", "3"]);
}

#[test]
fn a_command_s_help_shows_only_the_settings_that_it_uses() {
    let help =
        |words: &[&str]| gradmill(&[words, &["--help"]].concat(), &Config::default()).success();
    for (command, used, unused) in [
        (&["status"][..], "--token", "--device"),
        (&["checkpoint", "list"], "--checkpoint-dir", "--token"),
        (&["doctor"], "--device", "--root-uri"),
        (&["server"], "--memory-limit", "--worker-id"),
        (&["launch"], "--replicas", "--server-id"),
    ] {
        let text = help(command);
        assert!(text.contains(used) && !text.contains(unused), "{text}");
    }
    assert!(help(&["status"]).lines().count() < 30);
    // Every setting appears in the help of at least one command.
    let roles = [["scheduler"], ["server"], ["worker"], ["train"]].map(|role| help(&role)).concat();
    for setting in gradmill_net::config::var::ALL {
        assert_mentions(&roles, &[setting.name]);
    }
}
