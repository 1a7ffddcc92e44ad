//! A server program with its own updater and controller, and the worker that goes with it.
//!
//! ```sh
//! cargo build --release --bin gradmill --example sign_sgd
//! target/release/gradmill launch -n 2 -s 2 --command-on-servers -- target/release/examples/sign_sgd
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use gradmill::{Config, DType, Hooks, KVStore, NDArray, Result, Role};

const COUNT_UPDATES: i32 = 1;

fn main() -> Result<()> {
    let config = Config::from_env();
    match config.role()? {
        Role::Worker => work(),
        Role::Server | Role::Scheduler => gradmill::run_server(&config, hooks()),
    }
}

/// Moves each weight by a fixed step against the sign of its summed gradient.
fn hooks() -> Hooks {
    let updates = Arc::new(AtomicU64::new(0));
    let counter = updates.clone();
    Hooks::new()
        .updater(move |call| {
            counter.fetch_add(1, Ordering::Relaxed);
            Ok(call.weights.add_scaled(-0.125, &call.gradient.sign()?)?)
        })
        .controller(move |call| match call.id {
            COUNT_UPDATES => Ok(updates.load(Ordering::Relaxed).to_string().into()),
            other => Err(format!("unknown command {other}").into()),
        })
}

/// Minimises the distance from the weights to a target.
fn work() -> Result<()> {
    let kv = KVStore::create("dist_sync")?;
    let target = NDArray::from_slice(&[1.0_f32, -2.0, 0.5], &[3])?;
    let weights = NDArray::zeros(&[3], DType::F32)?;
    kv.init("w", &weights)?;
    for _ in 0..20 {
        kv.pushpull("w", &weights.sub(&target)?, &weights)?;
    }
    if kv.rank() == 0 {
        println!("weights: {:?}", weights.to_vec::<f32>()?);
        for (server, reply) in kv.send_command(COUNT_UPDATES, b"")?.into_iter().enumerate() {
            println!("server {server} ran {} updates", String::from_utf8_lossy(&reply?));
        }
    }
    kv.close()
}
