//! Helpers for the cluster tests. [`Job`] starts a cluster, [`Process`] watches one child process,
//! and [`Proxy`] disturbs connections. Use [`eventually`] to wait for a condition.

mod credentials;
mod job;
mod process;
mod proxy;
mod round_loop;
mod stand_in;

use std::fmt::{Debug, Display};
use std::time::{Duration, Instant};

use gradmill::{Config, KVStore, NDArray};

pub use self::credentials::Credentials;
pub use self::job::{Job, Port, Running};
pub use self::process::{Process, gradmill};
pub use self::proxy::Proxy;
pub use self::round_loop::RoundLoop;
pub use self::stand_in::with_stand_in;

/// The limit on every wait. It is far longer than anything takes, even on a busy machine, and only
/// turns a hang into a failure.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Polls `condition` until it returns a value. Panics, naming `what`, after [`DEADLINE`].
#[track_caller]
pub fn eventually<T>(what: impl Display, mut condition: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let asked_at = Instant::now();
        if let Some(found) = condition() {
            return found;
        }
        assert!(start.elapsed() < DEADLINE, "still waiting for {what}");
        // A costly condition, such as one that starts a process, must leave time for the job.
        let pause = 3 * asked_at.elapsed();
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(50)));
    }
}

/// Asserts that `text` contains each of `parts`.
#[track_caller]
pub fn assert_mentions(text: impl Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

/// Asserts that `result` is an error whose message contains each of `parts`.
#[track_caller]
pub fn assert_refused(result: gradmill::Result<impl Debug>, parts: &[&str]) {
    assert_mentions(result.unwrap_err(), parts);
}

/// Creates a store with an embedded cluster.
pub fn local() -> KVStore {
    KVStore::create_with("local", &Config::from_vars([("GRADMILL_TIMEOUT", DEADLINE.as_secs())]))
        .unwrap()
}

/// Pulls a key, and returns its first element.
pub fn first(kv: &KVStore, key: &str) -> f32 {
    values(&kv.get(key).unwrap())[0]
}

pub fn array(values: &[f32]) -> NDArray {
    NDArray::from_slice(values, &[values.len()]).unwrap()
}

pub fn filled(length: usize, value: f32) -> NDArray {
    array(&vec![value; length])
}

pub fn values(array: &NDArray) -> Vec<f32> {
    array.to_vec().unwrap()
}

/// Returns random numbers of very different magnitudes, so that their sum depends on the order of
/// addition.
pub fn noise(length: usize, seed: u64) -> Vec<f32> {
    use rand::{RngExt, SeedableRng};
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    (0..length)
        .map(|_| rng.random_range(-1.0..1.0) * (1 << rng.random_range(0..12)) as f32)
        .collect()
}
