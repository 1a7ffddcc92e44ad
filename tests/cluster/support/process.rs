//! A child process whose output can be watched.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use gradmill::Config;
use rustix::process::{Pid, Signal};

use super::eventually;

/// Starts the `gradmill` command.
pub fn gradmill(arguments: &[&str], config: &Config) -> Process {
    Process::start(env!("CARGO_BIN_EXE_gradmill"), arguments, config)
}

/// A child process. Dropping it kills the process, and prints its log if the test is failing.
pub struct Process {
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

/// The text of one output pipe, which a thread collects.
struct Capture {
    text: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(pipe: impl Read + Send + 'static) -> Self {
        let text = Arc::<Mutex<String>>::default();
        let sink = text.clone();
        let reader = std::thread::spawn(move || {
            for line in BufReader::new(pipe).lines().map_while(Result::ok) {
                sink.lock().unwrap().extend([line, "\n".into()]);
            }
        });
        Self { text, reader }
    }
}

impl Process {
    /// Starts a program. Its environment has only `config` and the variables that are needed to
    /// find programs and GPU drivers.
    pub fn start(program: &str, arguments: &[&str], config: &Config) -> Self {
        let prefixes = ["PATH", "HOME", "LD_LIBRARY_PATH", "CUDA_", "OCL_", "STAND_IN_"];
        let inherited = std::env::vars_os().filter(|(name, _)| {
            prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
        });
        Self::spawn(
            Command::new(program).args(arguments).env_clear().envs(inherited).envs(config.vars()),
        )
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stdout = child.stdout.take().unwrap();
        let stderr = child.stderr.take().unwrap();
        Self { child, stdout: Capture::new(stdout), stderr: Capture::new(stderr) }
    }

    pub fn stdout(&self) -> String {
        self.stdout.text.lock().unwrap().clone()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(format_args!("the log to say {text:?}"), || {
            self.stderr().contains(text).then_some(())
        });
    }

    /// Waits until a training process has logged three more epochs.
    #[track_caller]
    pub fn await_more_epochs(&self) {
        let epochs = || self.stderr().matches("epoch").count();
        let seen = epochs();
        eventually("training to go on", || (epochs() > seen + 2).then_some(()));
    }

    /// Waits until a training process has logged its last epoch. A long training on a busy machine
    /// outlasts one deadline, so each tenth of it has its own.
    #[track_caller]
    pub fn await_last_epoch(&self, epochs: u32) {
        let latest = || self.stderr().rsplit_once("epoch ")?.1.split_once('/')?.0.parse().ok();
        for tenth in 1..=10 {
            eventually("more epochs", || latest().filter(|&at: &u32| at >= epochs * tenth / 10));
        }
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Kills the process, and waits until it is dead.
    pub fn kill(&mut self) {
        let _already_gone = (self.child.kill(), self.child.wait());
    }

    /// Returns whether `member`, an entry of a job's status, is this process and is alive.
    pub fn is(&self, member: &serde_json::Value) -> bool {
        let process = member["process"].as_str().unwrap();
        member["state"] == "alive" && process.starts_with(&format!("pid {} ", self.child.id()))
    }

    /// Reads one of the process's files in /proc.
    pub fn read_proc(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).unwrap()
    }

    /// Returns the peak resident memory of the process, in bytes.
    pub fn peak_memory(&self) -> usize {
        let status = self.read_proc("status");
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let status = eventually("a process to exit", || self.child.try_wait().unwrap());
        let drained =
            || (self.stdout.reader.is_finished() && self.stderr.reader.is_finished()).then_some(());
        eventually("its output to end", drained);
        status
    }

    /// Waits for exit code 0, and returns standard output.
    #[track_caller]
    pub fn success(&mut self) -> String {
        assert!(self.wait().success(), "{}", self.stderr());
        self.stdout()
    }

    /// Waits for exit code 1, and returns standard error.
    #[track_caller]
    pub fn failure(&mut self) -> String {
        assert_eq!(self.wait().code(), Some(1), "{}", self.stderr());
        self.stderr()
    }

    /// Waits for success, with one JSON object as the whole of standard output.
    #[track_caller]
    pub fn json(&mut self) -> serde_json::Value {
        serde_json::from_str(&self.success()).unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- log of process {} ---\n{}", self.child.id(), self.stderr());
        }
    }
}
