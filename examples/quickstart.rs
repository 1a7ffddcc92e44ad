//! The program from the README. Run it with `gradmill launch -n 4 -s 2 -- quickstart`.

use gradmill::{KVStore, NDArray, Optimizer};

fn main() -> gradmill::Result<()> {
    let kv = KVStore::create("dist_sync")?;
    let weights = NDArray::from_slice(&[1.0_f32, 2.0], &[2])?;
    kv.init("w", &weights)?;
    kv.set_optimizer(Optimizer::adam(1e-3))?;
    for _ in 0..100 {
        let gradient = weights.mul(2.0)?;
        kv.pushpull("w", &gradient, &weights)?;
    }
    println!("{:?}", weights.to_vec::<f32>()?);
    kv.close()
}
