//! Tests updaters and controllers that users supply.

use std::sync::mpsc;

use gradmill::{Config, Hooks, InitOptions, Optimizer, Reduce};

use crate::support::*;

#[test]
fn an_updater_gets_the_keys_that_have_no_optimizer_slice_by_slice() {
    let kv = local();
    let (sender, calls) = mpsc::channel();
    let (small, large) = (filled(4, 1.0).reshape(&[2, 2]).unwrap(), filled(300_000, 1.0));
    kv.init(["small", "large", "sgd"], [&small, &large, &small]).unwrap();
    kv.init_with("plain", &small, InitOptions::new().optimizer(None)).unwrap();
    kv.set_optimizer_for("sgd", Optimizer::sgd(1.0)).unwrap();
    kv.push("small", &small.mul(5.0).unwrap()).unwrap();
    kv.set_updater(move |call| {
        sender.send((
            call.key.to_string(),
            call.round,
            call.offset,
            call.weights.shape().to_vec(),
        ))?;
        Ok(call.weights.add_scaled(2.0, call.gradient)?)
    })
    .unwrap();

    let keys = ["small", "large", "sgd", "plain"];
    kv.push(keys, [&small, &large, &small, &small]).unwrap();
    assert_eq!(keys.map(|key| first(&kv, key)), [7.0, 3.0, 0.0, 1.0]);
    assert_eq!(values(&kv.allreduce(&small, Reduce::Sum).unwrap()), [1.0; 4]);
    let mut calls: Vec<_> = calls.try_iter().collect();
    calls.sort();
    let expected = [
        ("\"large\"", 0, 0, vec![262_144]),
        ("\"large\"", 0, 262_144, vec![37_856]),
        ("\"small\"", 1, 0, vec![2, 2]),
    ];
    assert_eq!(
        calls,
        expected.map(|(key, round, offset, shape)| (key.to_string(), round, offset, shape))
    );
    kv.close().unwrap();
}

#[test]
fn a_failing_updater_changes_nothing_and_the_store_goes_on() {
    let (kv, value) = (local(), array(&[1.0]));
    kv.init("w", &value).unwrap();
    kv.set_updater(|call| {
        call.weights.add_assign(call.gradient)?;
        match call.round {
            0 => Err("not today".into()),
            1 => panic!("nor tomorrow"),
            _ => Ok(()),
        }
    })
    .unwrap();
    assert_refused(kv.pushpull("w", &value, &value), &["round 0", "not today"]);
    assert_refused(kv.pushpull("w", &value, &value), &["round 1", "nor tomorrow"]);
    assert_refused(kv.pushpull("w", &array(&[f32::NAN]), &value), &["not finite"]);
    kv.pushpull("w", &value, &value).unwrap();
    assert_eq!(values(&value), [2.0]);
    kv.close().unwrap();
}

#[test]
fn a_command_reaches_every_server_and_returns_each_reply_or_error() {
    let mut job = Job::new(2, 2);
    job.nodes.push(gradmill(&["scheduler"], &job.config));
    job.nodes.push(gradmill(&["server", "--server-id", "0"], &job.config));
    let hooks = Hooks::new().controller(|call| match call.id {
        7 => Ok([&[call.server as u8, call.worker as u8], call.body].concat()),
        8 => Ok(vec![0; 2 << 20]),
        other => Err(format!("no command {other}").into()),
    });
    let config = job.config.clone().with("DMLC_ROLE", "server").with("DMLC_SERVER_ID", 1);
    let server = Running::start(move || gradmill::run_server(&config, hooks));

    job.run(|kv| {
        let send = |id| <[_; 2]>::try_from(kv.send_command(id, b"hi").unwrap()).unwrap();
        let [stock, own] = send(7);
        assert_refused(stock, &["server 0", "no controller"]);
        assert_eq!(own.unwrap(), [1, kv.rank() as u8, b'h', b'i']);
        assert_refused(send(8)[1].clone(), &["server 1", "at most"]);
        assert_refused(send(-1)[1].clone(), &["server 1", "no command -1"]);
        assert_refused(kv.send_command(7, &vec![0; 2 << 20]), &["at most"]);
        assert_refused(kv.set_updater(|_| Ok(())), &["run_server"]);
    });
    server.join().unwrap();
}

#[test]
fn the_examples_run() {
    // `cargo test` builds the examples beside the binaries.
    let launch = |flags: &[&str], name| {
        let example = std::path::Path::new(env!("CARGO_BIN_EXE_gradmill"))
            .with_file_name("examples")
            .join(name);
        let line =
            [&["launch", "-n", "2", "-s", "2"], flags, &["--", example.to_str().unwrap()]].concat();
        gradmill(&line, &Config::default()).success()
    };
    assert_mentions(launch(&[], "quickstart"), &["[worker 1] [0.90"]);
    let output = launch(&["--command-on-servers"], "sign_sgd");
    assert_mentions(
        output,
        &["weights: [1.0, -2.0, 0.5]", "server 0 ran 20 updates", "server 1 ran 0 updates"],
    );
}
