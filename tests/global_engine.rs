//! Tests a store together with calls that act on the whole global engine. Those calls would disturb
//! other tests, so this binary has only one test.

use std::sync::mpsc;
use std::time::Duration;

use gradmill::engine::Engine;
use gradmill::{Config, KVStore, NDArray, Optimizer, Result};

fn push_around_the_engine() -> Result<Vec<f32>> {
    let (engine, kv) = (Engine::global(), KVStore::create_with("local", &Config::default())?);
    let one = NDArray::from_slice(&[1.0_f32], &[])?;
    kv.init(["a", "b"], [&one, &one])?;
    kv.set_optimizer(Optimizer::sgd(1.0).clip_norm(100.0))?;

    // This round cannot close before "b" is pushed, and nothing here may wait for it.
    kv.push("a", &one)?;
    engine.wait_all()?;
    engine.stop();
    kv.push("b", &one)?;
    let value = kv.get("b")?.to_vec()?;
    engine.shutdown();
    kv.close().map(|()| value)
}

#[test]
fn a_push_neither_holds_the_engine_up_nor_is_lost_when_it_stops() {
    let (sender, result) = mpsc::channel();
    std::thread::spawn(move || sender.send(push_around_the_engine()));
    assert_eq!(result.recv_timeout(Duration::from_secs(60)).unwrap().unwrap(), [0.0]);
}
