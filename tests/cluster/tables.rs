//! Tests embedding tables.

use gradmill::{
    DType, Error, InitOptions, KVStore, Mode, NDArray, Optimizer, Reduce, RowInit, TableOptions,
};

use crate::support::*;

fn rows(dim: usize, values: &[f32]) -> NDArray {
    array(values).reshape(&[values.len() / dim, dim]).unwrap()
}

fn read(kv: &KVStore, key: &str, ids: &[u64]) -> Vec<f32> {
    values(&kv.get_rows(key, ids).unwrap().cast(DType::F32).unwrap())
}

fn table(dim: usize, optimizer: Optimizer) -> TableOptions {
    TableOptions::new(dim).with(InitOptions::new().optimizer(optimizer))
}

#[test]
fn repeats_add_an_empty_push_closes_the_round_and_other_rows_are_untouched() {
    Job::new(2, 2).start().run(|kv| {
        kv.init_table("t", table(1, Optimizer::sgd(1.0).weight_decay(0.5))).unwrap();
        kv.set_rows("t", &[3, 3, u64::MAX], &rows(1, &[1.0, 8.0, 9.0])).unwrap();
        kv.barrier().unwrap();
        let (ids, gradient): (&[u64], &[f32]) =
            if kv.rank() == 0 { (&[5, 1, 5], &[1.0, 2.0, 4.0]) } else { (&[], &[]) };
        kv.push_rows("t", ids, &rows(1, gradient)).unwrap();
        assert_eq!(read(kv, "t", &[5, 3, 1, 0, 5, u64::MAX]), [-5.0, 8.0, -2.0, 0.0, -5.0, 9.0]);
        assert_eq!(read(kv, "t", &[]), [0.0; 0]);
    });
}

#[test]
fn initial_rows_depend_on_seed_key_and_id_and_follow_their_distribution() {
    let (kv, ids) = (local(), Vec::from_iter(0..5000));
    let draw = |key, init, seed| {
        kv.init_table(key, TableOptions::new(9).init(init, 2.0).seed(seed)).unwrap();
        read(&kv, key, &ids)
    };
    let (normal, uniform) = (draw("n", RowInit::Normal, 0), draw("u", RowInit::Uniform, 0));
    for (values, variance) in [(&normal, 4.0), (&uniform, 4.0 / 3.0)] {
        let moment =
            |power| values.iter().map(|&x| f64::from(x).powi(power)).sum::<f64>() / 45_000.0;
        assert!(moment(1).abs() < 0.03 && (moment(2) / variance - 1.0).abs() < 0.03);
    }
    assert!(uniform.iter().all(|x| x.abs() < 2.0) && draw("other", RowInit::Normal, 0) != normal);
    let other = local();
    other.init_table("n", TableOptions::new(9).init(RowInit::Normal, 2.0).seed(1)).unwrap();
    assert!(read(&other, "n", &ids) != normal);
    // Unwritten rows are not stored, even in checkpoints, so their initial values must never
    // change.
    assert!((normal[9] + 1.44633).abs() < 1e-5 && (uniform[9] + 1.16325).abs() < 1e-5);
    for kv in [kv, other] {
        kv.close().unwrap();
    }
}

/// When every round pushes every row, a table must behave as a dense key with its rows reordered.
#[test]
fn every_optimizer_and_type_gives_the_bits_of_a_dense_key_on_any_number_of_servers() {
    let work = |kv: &KVStore| {
        let ids = Vec::from_iter((0..200).map(|n| u64::MAX - n * (1 << 40)));
        let optimizers = [
            Some(Optimizer::sgd(0.1)),
            Some(Optimizer::sgd(0.1).momentum(0.9).dampening(0.5)),
            Some(Optimizer::rmsprop(0.1).momentum(0.5).centered(true)),
            Some(Optimizer::adamw(0.1)),
            Some(Optimizer::ftrl(0.1)),
            None,
        ];
        let mut seen = Vec::new();
        for dtype in [DType::F32, DType::F64, DType::Bf16] {
            let (sparse, dense) = (format!("table {dtype}"), format!("dense {dtype}"));
            let mean = InitOptions::new().reduce(Reduce::Mean);
            kv.init_table(
                &sparse,
                TableOptions::new(5).dtype(dtype).init(RowInit::Normal, 1.0).with(mean.clone()),
            )
            .unwrap();
            let weights = kv.get_rows(&sparse, &ids).unwrap();
            kv.init_with(&dense, &weights, mean).unwrap();
            for (round, optimizer) in optimizers.iter().flat_map(|each| [each; 3]).enumerate() {
                kv.set_optimizer_for([&sparse, &dense], optimizer.clone()).unwrap();
                let gradient = rows(5, &noise(1000, 10 * round as u64 + u64::from(kv.rank())))
                    .cast(dtype)
                    .unwrap();
                let weighted = kv.transfer().weight(1.0 + f64::from(kv.rank()));
                weighted.push_rows(&sparse, &ids, &gradient).unwrap();
                weighted.pushpull(&dense, &gradient, &weights).unwrap();
                let exact =
                    |array: &NDArray| array.cast(DType::F64).unwrap().to_vec::<f64>().unwrap();
                seen.push(exact(&kv.get_rows(&sparse, &ids).unwrap()));
                assert!(seen[seen.len() - 1] == exact(&weights), "{dtype}, round {round}");
            }
        }
        seen
    };
    assert!(Job::new(3, 1).start().run(work) == Job::new(3, 3).start().run(work));
}

#[test]
fn calls_far_larger_than_a_message_arrive_whole_through_a_link_that_is_cut() {
    const DIM: usize = 40_000;
    let server = Port::reserve();
    let proxy = Proxy::start(server.number, 40 << 20..50 << 20, 1);
    let mut job = Job::new(1, 1).through(&proxy).start();
    job.run(move |kv| {
        kv.init_table("t", table(DIM, Optimizer::sgd(1.0))).unwrap();
        let ids = Vec::from_iter(0..600);
        let ramp = rows(DIM, &Vec::from_iter(ids.iter().flat_map(|&id| [id as f32; DIM])));
        kv.set_rows("t", &ids, &ramp).unwrap();
        kv.push_rows("t", &ids, &ramp.mul(-2.0).unwrap()).unwrap();
        assert!(read(kv, "t", &ids) == values(&ramp.mul(3.0).unwrap()) && proxy.cuts() >= 3);
    });
}

#[test]
fn asynchronous_and_stale_pushes_each_count_once() {
    Job::new(3, 2).start().run(|kv| {
        for (key, mode) in [("async", Mode::Async), ("stale", Mode::Stale(1))] {
            let options = InitOptions::new().mode(mode).optimizer(Optimizer::sgd(1.0));
            kv.init_table(key, TableOptions::new(1).with(options)).unwrap();
            for step in 0..20 {
                kv.push_rows(key, &[7, 100 + u64::from(kv.rank())], &rows(1, &[-1.0, -1.0]))
                    .unwrap();
                let seen = read(kv, key, &[100, 101, 102]);
                assert_eq!(seen[kv.rank() as usize], step as f32 + 1.0);
                assert!(mode == Mode::Async || seen.iter().all(|&count| count >= step as f32));
            }
            kv.barrier().unwrap();
            assert_eq!(read(kv, key, &[7]), [60.0]);
        }
    });
}

#[test]
fn a_quorum_goes_on_without_a_straggler_whose_rows_are_dropped() {
    Job::new(2, 2).start().run(|kv| {
        let options = InitOptions::new().mode(Mode::quorum(1)).optimizer(Optimizer::sgd(1.0));
        kv.init_table("t", TableOptions::new(1).with(options)).unwrap();
        let push = || {
            kv.push_rows("t", &[kv.rank().into()], &rows(1, &[-1.0])).and_then(|()| kv.flush("t"))
        };
        let early = (kv.rank() == 0).then(push);
        kv.barrier().unwrap();
        assert_eq!(early.unwrap_or_else(push).unwrap().dropped.len(), kv.rank() as usize);
        assert_eq!(read(kv, "t", &[0, 1]), [1.0, 0.0]);
    });
}

#[test]
fn tables_and_dense_keys_share_a_norm_and_skip_together() {
    let kv = local();
    kv.set_optimizer(Optimizer::sgd(1.0).clip_norm(1.0)).unwrap();
    kv.init_table("t", TableOptions::new(1)).unwrap();
    kv.init("w", &array(&[0.0])).unwrap();
    kv.push_rows("t", &[1, 2], &rows(1, &[2.0, f32::NAN])).unwrap();
    assert_refused(kv.get_rows("t", &[1]), &["clip_norm"]);
    kv.push("w", &array(&[1.0])).unwrap();
    assert_refused(kv.flush_all(), &["\"t\"", "worker 0", "not finite"]);

    kv.push_rows("t", &[1, 2], &rows(1, &[2.0, 2.0])).unwrap();
    kv.push("w", &array(&[1.0])).unwrap();
    let got = [read(&kv, "t", &[1, 2]), vec![first(&kv, "w")]].concat();
    assert!(
        got.iter().zip([2.0, 2.0, 1.0]).all(|(got, gradient)| (got + gradient / 3.0).abs() < 1e-6)
    );

    kv.abstain("t").unwrap();
    kv.push("w", &array(&[0.5])).unwrap();
    assert_eq!(read(&kv, "t", &[1, 2]), got[..2]);
    kv.close().unwrap();
}

#[test]
fn past_its_memory_limit_a_server_refuses_new_rows_and_lives() {
    Job::new(1, 1).with("GRADMILL_MEMORY_LIMIT", "8MiB").start().run(|kv| {
        kv.init_table("t", table(64, Optimizer::sgd(1.0))).unwrap();
        let (many, ones) = (Vec::from_iter(0..100_000), rows(64, &vec![1.0; 6_400_000]));
        // Reading stores nothing.
        assert!(read(kv, "t", &many).iter().all(|&x| x == 0.0));
        let push = |count| {
            kv.push_rows("t", &many[..count], &ones.slice(0..count).unwrap())
                .and_then(|()| kv.flush("t"))
        };
        push(1000).unwrap();
        let Err(Error::TableFull { rows: refused, .. }) = push(100_000) else {
            panic!("all fitted")
        };
        assert_eq!(
            (kv.count_rows("t").unwrap(), read(kv, "t", &[999])[0]),
            (100_000 - refused, -2.0)
        );
        assert_refused(kv.set_rows("t", &many, &ones), &["table \"t\"", "GRADMILL_MEMORY_LIMIT"]);
        let before = read(kv, "t", &[0])[0];
        push(1000).unwrap();
        assert_eq!(read(kv, "t", &[0])[0], before - 1.0);

        // Another table gets the memory of rows that are deleted.
        kv.delete_rows("t", &many).unwrap();
        kv.init_table("u", table(64, Optimizer::sgd(1.0))).unwrap();
        kv.set_rows("u", &many[..20_000], &ones.slice(0..20_000).unwrap()).unwrap();
        let batches = Vec::from_iter(kv.scan_rows("u").map(Result::unwrap));
        let mut ids = Vec::from_iter(batches.iter().flat_map(|batch| batch.ids.clone()));
        ids.sort_unstable();
        assert!(batches.len() > 1 && ids == many[..20_000]);
    });
}

#[test]
fn rows_that_could_be_set_can_be_trained() {
    Job::new(1, 1).with("GRADMILL_MEMORY_LIMIT", "8MiB").start().run(|kv| {
        kv.init_table("t", table(64, Optimizer::adam(1.0))).unwrap();
        let ones = rows(64, &[1.0; 6400]);
        let batch = |n: u64| Vec::from_iter(100 * n..100 * (n + 1));
        let fitted = (0..1000).take_while(|&n| kv.set_rows("t", &batch(n), &ones).is_ok()).count();
        assert!((10..1000).contains(&fitted));
        for n in 0..fitted as u64 {
            kv.push_rows("t", &batch(n), &ones).unwrap();
        }
        kv.flush("t").unwrap();
    });
}

#[test]
fn what_does_not_fit_a_table_is_refused_and_keeps_its_turn() {
    let (kv, pair) = (local(), rows(2, &[1.0, 2.0]));
    kv.init_table("t", TableOptions::new(2)).unwrap();
    assert_refused(kv.push_rows("t", &[1, 2], &pair), &["each of 2 ids", "[1, 2]"]);
    assert_refused(kv.push_rows("t", &[1, 2], &rows(1, &[1.0; 4])), &["shape [2]", "[4, 1]"]);
    assert_refused(kv.push_rows(["t", "t"], [&[1][..], &[2]], [&pair; 2]), &["twice"]);
    assert_refused(kv.push("t", &array(&[1.0, 2.0])), &["is a table"]);
    assert_refused(kv.init_table("u", TableOptions::new(1 << 18)), &["a row has"]);
    assert_refused(kv.init_table("u", TableOptions::new(1).dtype(DType::I32)), &["floating-point"]);
    assert_refused(
        kv.init_table("u", TableOptions::new(1).init(RowInit::Normal, f64::NAN)),
        &["scale"],
    );

    kv.set_updater(|_| Ok(())).unwrap();
    kv.push_rows("t", &[1], &pair).unwrap();
    assert_refused(kv.flush("t"), &["round 0", "updater takes no tables"]);
    kv.close().unwrap();
}
