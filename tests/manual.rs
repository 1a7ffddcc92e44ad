//! Runs the Rust blocks of the manual.
//!
//! python/tests/test_manual.py checks that each block appears here unchanged, apart from spacing.
//! Each test is named after its page in docs/.

use std::net::Ipv4Addr;

use gradmill::engine::{Engine, Op, Var};
use gradmill::{
    Config, Context, DType, Hooks, InitOptions, KVStore, Mode, NDArray, Node, Optimizer, Reduce,
    RowInit, Schedule, TableOptions,
};
use tokio::net::TcpSocket;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Settings that turn a hang into a failure.
fn with_deadline() -> Config {
    Config::from_vars([("GRADMILL_TIMEOUT", 100)])
}

fn local_store() -> gradmill::Result<KVStore> {
    KVStore::create_with("local", &with_deadline())
}

fn array(values: &[f32]) -> gradmill::Result<NDArray> {
    NDArray::from_slice(values, &[values.len()])
}

/// A job of one worker and one server, of which only the scheduler has been started.
struct Job {
    config: Config,
    address: String,
    scheduler: Node,
    /// Bound but not listening, so that only the scheduler can take its port.
    _reservation: TcpSocket,
}

impl Job {
    fn start() -> Outcome<Self> {
        let reservation = TcpSocket::new_v4()?;
        reservation.set_reuseaddr(true)?;
        reservation.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = reservation.local_addr()?;
        let config = with_deadline()
            .with("DMLC_PS_ROOT_URI", address.ip())
            .with("DMLC_PS_ROOT_PORT", address.port())
            .with("DMLC_NUM_WORKER", 1)
            .with("DMLC_NUM_SERVER", 1)
            .with("GRADMILL_DEVICE", "cpu");
        let scheduler = Node::start(&config.clone().with("DMLC_ROLE", "scheduler"), Hooks::new())?;
        Ok(Self { config, address: address.to_string(), scheduler, _reservation: reservation })
    }

    fn server_config(&self) -> Config {
        self.config.clone().with("DMLC_ROLE", "server")
    }
}

/// tests/cluster/devices.rs makes the same calls on GPUs.
#[test]
fn devices_arrays_on_a_device() -> Outcome {
    let (kv, context) = (local_store()?, Context::Cpu);
    kv.init("w", &array(&[0.0, 0.0])?)?;

    let x = NDArray::from_slice(&[1.0_f32, 2.0], &[2])?.copy_to(context)?;
    let gradient = x.mul(2.0)?; // a kernel on that context's device
    kv.pushpull("w", &gradient, &x)?; // values and outputs may be on any context
    println!("{:?}", x.to_vec::<f32>()?);

    assert_eq!(x.to_vec::<f32>()?, [2.0, 4.0]);
    Ok(kv.close()?)
}

#[test]
fn engine_ndarray() -> Outcome {
    let x = NDArray::empty(&[4, 2], DType::F32)?; // no memory yet; reading it would be an error
    Context::Cpu.seed(7)?;
    x.fill_normal(0.0, 1.0)?;
    x.slice(0..2)?.mul_assign(0.5)?;
    let norms = x.mul(&x)?.sqrt()?.to_vec::<f32>()?;

    assert_eq!(norms.len(), 8);
    for (norm, element) in norms.into_iter().zip(x.to_vec::<f32>()?) {
        assert!((norm - element.abs()).abs() < 1e-6);
    }
    Ok(())
}

#[test]
fn engine_your_own_operations() -> Outcome {
    let (engine, a, b) = (Engine::global(), Var::new(), Var::new());
    engine.push(Op::new("produce").writes([&a]), || Ok(()));
    engine.push_async(Op::new("send").reads([&a]).writes([&b]).priority(1), |ticket| {
        let completion = ticket.start();
        std::thread::spawn(move || completion.finish(Ok(())));
    });
    engine.wait_for(&b)?;
    Ok(())
}

#[test]
fn optimizers() -> Outcome {
    let (kv, zero, one) = (local_store()?, array(&[0.0])?, array(&[1.0])?);
    kv.init(["w", "bias", "counts"], [&zero, &zero, &zero])?;

    kv.set_optimizer(Optimizer::adamw(1e-3).betas((0.9, 0.95)).clip_norm(1.0))?; // the default
    kv.set_optimizer_for("bias", Optimizer::sgd(0.1).momentum(0.9))?; // a key's own
    kv.set_optimizer_for("counts", None)?; // opted out
    kv.set_learning_rate(Schedule::from_fn(|round| 1e-3 / (1 + round) as f64))?;
    let from_text = Optimizer::from_json(r#"{"name": "adam", "lr": 0.001}"#)?;

    for (key, expected) in [("w", -1e-3), ("bias", -0.1), ("counts", 1.0)] {
        kv.push(key, &one)?;
        assert!((kv.get(key)?.to_vec::<f32>()?[0] - expected).abs() < 1e-6, "{key}");
    }
    kv.set_optimizer(from_text)?;
    Ok(kv.close()?)
}

#[test]
fn readers_reading_a_running_job() -> Outcome {
    let job = Job::start()?;
    let server = Node::start(&job.server_config(), Hooks::new())?;
    let (kv, address) = (KVStore::create_with("dist_sync", &job.config)?, &job.address);
    kv.init_table("emb", TableOptions::new(2).init(RowInit::Normal, 1.0))?;

    let reader = gradmill::Reader::connect(address)?; // such as "scheduler-host:9091"
    let rows = reader.snapshot()?.get_rows("emb", &[5, 1])?;

    assert_eq!(rows.to_vec::<f32>()?, kv.get_rows("emb", &[5, 1])?.to_vec::<f32>()?);
    drop(reader);
    kv.close()?;
    server.wait()?;
    Ok(job.scheduler.wait()?)
}

#[test]
fn store_keys() -> Outcome {
    let (kv, a, b) = (local_store()?, array(&[1.0])?, array(&[2.0, 3.0])?);

    let options = InitOptions::new().mode("stale:3".parse()?).reduce(Reduce::Mean);
    kv.init_with(["a", "b"], [&a, &b], options)?;

    assert_eq!(kv.spec("b")?.mode, "stale:3".parse::<Mode>()?);
    Ok(kv.close()?)
}

#[test]
fn store_steps() -> Outcome {
    let kv = local_store()?;
    kv.init("w", &array(&[0.0])?)?;
    // With no optimizer, each step replaces the value with this one.
    let gradient = |weights: &NDArray, _step| weights.add(1.0).unwrap();

    for step in kv.steps(1000) {
        let step = step?;
        kv.push("w", &gradient(&kv.get("w")?, step.number()))?;
        step.commit()?; // or commit_scaled(0.5) or skip(); the end of the iteration commits too
    }

    assert_eq!(kv.get("w")?.to_vec::<f32>()?, [1000.0]);
    Ok(kv.close()?)
}

#[test]
fn store_your_own_updater_and_controller() -> Outcome {
    let job = Job::start()?;
    let config = job.server_config();
    let server = std::thread::spawn(move || -> gradmill::Result<()> {
        let hooks = Hooks::new()
            .updater(|call| Ok(call.weights.add_scaled(-0.1, &call.gradient.sign()?)?))
            .controller(|call| Ok(call.body.to_vec()));
        gradmill::run_server(&config, hooks)?;
        Ok(())
    });

    let kv = KVStore::create_with("dist_sync", &job.config)?;
    kv.init("w", &array(&[0.0])?)?;
    kv.push("w", &array(&[5.0])?)?;
    assert_eq!(kv.get("w")?.to_vec::<f32>()?, [-0.1]);
    assert_eq!(kv.send_command(1, b"echo")?.remove(0)?, b"echo");
    kv.close()?;
    server.join().unwrap()?;
    Ok(job.scheduler.wait()?)
}

#[test]
fn tables() -> Outcome {
    let kv = local_store()?;

    kv.init_table("emb", TableOptions::new(64).init(RowInit::Normal, 0.01))?;
    let rows = kv.get_rows("emb", &[5, 1, 5])?;
    kv.push_rows("emb", &[5, 1, 5], &rows)?;

    // With no optimizer, a row becomes the sum of what was pushed for its id.
    let doubled = rows.slice(0..1)?.mul(2.0)?;
    assert_eq!(kv.get_rows("emb", &[5])?.to_vec::<f32>()?, doubled.to_vec::<f32>()?);
    Ok(kv.close()?)
}
