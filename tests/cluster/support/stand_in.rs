//! Runs a test against the stand-in for the CUDA driver.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Process, assert_mentions};

/// The environment variable that marks the child process in which the stand-in is loaded.
const LOADED: &str = "STAND_IN_LOADED";

/// The folder of the stand-in's `libcuda.so.1`, which is built on first use.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-stand-in");
    std::fs::create_dir_all(&folder).unwrap();
    // The library is built aside and then renamed, as another test process may be loading it.
    let scratch = tempfile::tempdir_in(&folder).unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda_stand_in/build.sh");
    Process::spawn(Command::new("sh").arg(script).arg(scratch.path())).success();
    for name in ["libcuda.so.1", "libcuda.so"] {
        std::fs::rename(scratch.path().join(name), folder.join(name)).unwrap();
    }
    folder
});

/// Runs `body` with the stand-in as the CUDA driver, and with `settings` in the environment.
///
/// A process loads its driver only once, so this runs the calling test again in a child process,
/// whose own children inherit the stand-in. The test's name is taken from the type of `body`, which
/// must therefore be a closure written directly in the test function.
pub fn with_stand_in<F: FnOnce()>(settings: &[(&str, &str)], body: F) {
    if std::env::var_os(LOADED).is_some() {
        return body();
    }
    let test = std::any::type_name::<F>()
        .trim_start_matches("cluster::")
        .trim_end_matches("::{{closure}}");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--nocapture"]).envs(settings.iter().copied());
    command.env(LOADED, "1").env("LD_LIBRARY_PATH", &*FOLDER);
    assert_mentions(Process::spawn(&mut command).success(), &["1 passed"]);
}
