//! Tests missing, multiple, full and broken devices, as simulated by the stand-in for the CUDA
//! driver.

use gradmill::{Config, Context, InitOptions, KVStore, Mode, Optimizer};

use crate::support::*;

const MIB: usize = 1 << 18;

fn train(more: &str) -> Process {
    let line = format!("train --epochs 1 --json {more}");
    gradmill(&line.split_whitespace().collect::<Vec<_>>(), &Config::default())
}

/// Checks that the server of a default training logs one line, which says why it uses the CPU.
fn falls_back_to_the_cpu(because: &str) {
    let mut job = train("-s 1");
    job.success();
    let log = job.stderr();
    let lines: Vec<_> = log.lines().filter(|line| line.starts_with("[server")).collect();
    assert_eq!(lines.len(), 1, "{log}");
    assert_mentions(lines[0], &["using cpu", because]);
}

#[test]
fn a_missing_device_is_an_error_where_it_is_named() {
    for device in ["cuda:999", "opencl:999"] {
        let named = [&format!("device {device} is not usable")[..]];
        let config = Config::from_vars([("GRADMILL_DEVICE", device)]);
        assert_refused(KVStore::create_with("local", &config), &named);
        assert_mentions(train(&format!("--device {device}")).failure(), &named);
        assert_mentions(gradmill(&["bench", "kernels"], &config).failure(), &named);
        let mut doctor = gradmill(&["doctor"], &config);
        assert_mentions(doctor.failure() + &doctor.stdout(), &named);
    }
}

#[test]
fn auto_passes_over_a_driver_with_no_device() {
    with_stand_in(&[("STAND_IN_DEVICES", "0")], || {
        falls_back_to_the_cpu("CUDA error 100");
        assert_mentions(train("--device cuda").failure(), &["CUDA is not available"]);
    });
}

#[test]
fn auto_passes_over_an_old_driver() {
    with_stand_in(&[("STAND_IN_FAULT", "old")], || falls_back_to_the_cpu("12 or later"));
}

#[test]
fn missing_waits_fail_the_doctor_and_the_self_check() {
    with_stand_in(&[("STAND_IN_FAULT", "forget-waits")], || {
        let mut doctor = gradmill(&["doctor", "--device", "cuda:0"], &Config::default());
        assert_mentions(doctor.failure(), &["do not train on cuda:0"]);
        let orders = [
            "a kernel after an upload",
            "a download after",
            "an upload over",
            "an upload to",
            "all streams",
        ];
        for order in orders.iter() {
            assert_mentions(doctor.stdout(), &[&format!("FAILED {order}")]);
        }
        falls_back_to_the_cpu("on the CPU");
    });
}

#[test]
fn the_servers_of_a_host_are_spread_over_its_gpus() {
    with_stand_in(&[("STAND_IN_DEVICES", "2")], || {
        for (flags, expected) in
            [("", [0, 1, 0]), ("--device cuda", [0, 1, 0]), ("--device cuda:1", [1; 3])]
        {
            let mut job = train(&format!("-s 3 {flags}"));
            job.success();
            for (rank, index) in expected.into_iter().enumerate() {
                let log = job.stderr();
                let line = log.lines().find(|line| line.starts_with(&format!("[server {rank}]")));
                assert_mentions(
                    line.unwrap(),
                    &[&format!("using cuda:{index} (stand-in {index})")],
                );
            }
        }
    });
}

#[test]
fn under_launch_servers_take_only_the_gpus_that_no_worker_needs() {
    with_stand_in(&[("STAND_IN_DEVICES", "3")], || {
        for (flags, expected) in [
            ("-n 1", ["cuda:1", "cuda:2"]),
            ("-n 2", ["cuda:2", "cuda:2"]),
            ("-n 3", ["cpu", "cpu"]),
            ("-n 1 --env-worker CUDA_VISIBLE_DEVICES=2", ["cpu", "cpu"]),
            ("-n 3 --device cuda", ["cuda:0", "cuda:1"]),
        ] {
            let worker = ["--", env!("CARGO_BIN_EXE_gradmill"), "bench", "tiny", "--steps=1"];
            let words = ["launch", "-s", "2"].into_iter().chain(flags.split(' ')).chain(worker);
            let mut job = gradmill(&Vec::from_iter(words), &Config::default());
            job.success();
            let log = job.stderr();
            for (rank, device) in expected.into_iter().enumerate() {
                let line = log.lines().find(|line| line.starts_with(&format!("[server {rank}]")));
                assert_mentions(line.unwrap(), &[&format!("using {device} ")]);
            }
        }
    });
}

#[test]
fn a_device_that_fails_its_check_is_released() {
    with_stand_in(&[("STAND_IN_FAULT", "forget-waits"), ("STAND_IN_TRACE", "1")], || {
        let job = Job::new(1, 1).start();
        job.nodes[1].await_log("using cpu");
        assert_mentions(job.nodes[1].stderr(), &["release of device 0"]);
    });
}

#[test]
fn only_a_device_store_sums_on_a_gpu_and_it_takes_values_from_several() {
    with_stand_in(&[("STAND_IN_DEVICES", "2")], || {
        let on = |index, value| filled(1000, value).copy_to(Context::Cuda(index)).unwrap();
        let allocations = || {
            let stats = Context::Cuda(1).storage().unwrap().stats();
            stats.hits + stats.misses
        };
        for (store_type, on_device) in [("local", false), ("device", true)] {
            let kv = KVStore::create_with(store_type, &Config::default()).unwrap();
            let gradients = [on(1, 1.0), on(0, 2.0).add(&on(1, 4.0)).unwrap()];
            for gradient in &gradients {
                gradient.wait().unwrap();
            }
            kv.init("w", &gradients[0]).unwrap();
            let before = allocations();
            kv.pushpull("w", &gradients, &gradients).unwrap();
            assert_eq!(allocations() > before, on_device);
            assert_eq!(gradients.each_ref().map(values), [[7.0; 1000]; 2]);
            kv.close().unwrap();
        }
    });
}

#[test]
fn small_slices_share_launches() {
    with_stand_in(&[("STAND_IN_TRACE", "1")], || {
        let mut job = Job::new(1, 1).with("GRADMILL_DEVICE", "cuda:0").start();
        job.run(|kv| {
            let arrays = vec![filled(16, 1.0); 2000];
            kv.init(0..2000, &arrays).unwrap();
            kv.set_optimizer(Optimizer::adam(0.1)).unwrap();
            kv.push(0..2000, &arrays).unwrap();
        });
        let launches = job.nodes[1].stderr().matches("launch of adam_f32").count();
        assert!((1..500).contains(&launches), "{launches}");
    });
}

#[test]
fn an_init_that_does_not_fit_fails_on_every_worker_and_leaves_its_room_and_its_names() {
    with_stand_in(&[("STAND_IN_BYTES", "40000000")], || {
        Job::new(3, 2).with("GRADMILL_DEVICE", "cuda:0").start().run(|kv| {
            // There are more keys than one message to the scheduler holds, and the last is too
            // large.
            let arrays = |last| [vec![filled(4, 1.0); 600], vec![filled(last * MIB, 1.0)]].concat();
            // Worker 2 comes only when the others have failed.
            let late = kv.rank() == 2;
            if late {
                kv.barrier().unwrap();
            }
            assert_refused(
                kv.init(0..601, &arrays(100)),
                &["was not created", "server", "cannot allocate", "cuda:0"],
            );
            if !late {
                kv.barrier().unwrap();
            }
            assert_refused(kv.get(0), &["not initialised"]);

            kv.init(0..601, &arrays(24)).unwrap();
            let small = array(&[1.0; 4]);
            kv.pushpull(0, &small, &small).unwrap();
            assert_eq!((values(&small)[0], values(&kv.get(600).unwrap())[0]), (3.0, 1.0));
        });
    });
}

#[test]
fn an_init_leaves_room_for_its_optimizer_and_for_the_rounds_of_other_keys() {
    with_stand_in(&[("STAND_IN_BYTES", "200000000")], || {
        Job::new(2, 1).with("GRADMILL_DEVICE", "cuda:0").start().run(|kv| {
            let small = filled(MIB, 1.0);
            kv.init_with("small", &small, InitOptions::new().mode(Mode::Async)).unwrap();
            kv.set_optimizer(Optimizer::adam(0.5)).unwrap();
            // Worker 1 keeps pushing during worker 0's init, until worker 0 sets the key "over".
            let over = array(&[0.0]);
            kv.init_with("over", &over, InitOptions::new().mode(Mode::Async).optimizer(None))
                .unwrap();
            while kv.rank() == 1 && first(kv, "over") == 0.0 {
                kv.pushpull("small", &small, &small).unwrap();
            }
            assert_refused(
                kv.init("w", &filled(70 * MIB, 1.0)),
                &["was not created", "out of memory"],
            );
            kv.push("over", &array(&[1.0])).unwrap();
        });
    });
}

#[test]
fn state_for_a_later_optimizer_that_does_not_fit_fails_the_push_and_skips_its_whole_group() {
    with_stand_in(&[("STAND_IN_BYTES", "80000000")], || {
        Job::new(1, 1).with("GRADMILL_DEVICE", "cuda:0").start().run(|kv| {
            let large = filled(25 * MIB, 1.0);
            kv.init("w", &large).unwrap();
            kv.set_optimizer(Optimizer::adam(0.5).clip_norm(1.0)).unwrap();
            assert_refused(
                kv.pushpull("w", &large, &large),
                &["round 0", "cuda:0 is out of memory"],
            );
            assert!(values(&kv.get("w").unwrap()).iter().all(|&weight| weight == 1.0));
        });
    });
}

#[test]
fn a_device_that_crashes_in_its_self_check_harms_nothing_after_it() {
    with_stand_in(&[("STAND_IN_FAULT", "adam_f32")], || {
        let kv = KVStore::create_with("device", &Config::default()).unwrap();
        kv.init("w", &filled(MIB, 1.0).copy_to(Context::Pinned).unwrap()).unwrap();
        gradmill::engine::Engine::global().wait_all().unwrap();
        assert_eq!(first(&kv, "w"), 1.0);
        kv.close().unwrap();
    });
}

#[test]
fn a_device_that_crashes_fails_the_job_by_name() {
    with_stand_in(&[("STAND_IN_FAULT", "ftrl_f32")], || {
        let mut job = Job::new(1, 1).start();
        let worker = job.worker(0, |kv| {
            let value = array(&[1.0]);
            kv.init("w", &value).unwrap();
            kv.set_optimizer(Optimizer::ftrl(0.1)).unwrap();
            kv.pushpull("w", &value, &value)
        });
        let named = ["server 0 gave up", "cuda:0", "CUDA error 719"];
        assert_refused(worker.join(), &named);
        for node in &mut job.nodes {
            assert_mentions(node.failure(), &named);
        }
    });
}
