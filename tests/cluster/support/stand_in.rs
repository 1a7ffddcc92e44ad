//! Runs a test against the stand-in for the CUDA driver.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Process, assert_mentions};

const LOADED: &str = "STAND_IN_LOADED";

/// The folder of `libcuda.so.1`.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-stand-in");
    std::fs::create_dir_all(&folder).unwrap();
    // Built aside, as another test process may be loading it.
    let scratch = tempfile::tempdir_in(&folder).unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda_stand_in/build.sh");
    Process::spawn(Command::new("sh").arg(script).arg(scratch.path())).success();
    for name in ["libcuda.so.1", "libcuda.so"] {
        std::fs::rename(scratch.path().join(name), folder.join(name)).unwrap();
    }
    folder
});

/// A process loads its driver once, so this runs the calling test again in a process of its own,
/// which runs `body`. That process and its children have the stand-in, with these `settings`.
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
