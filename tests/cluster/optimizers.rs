//! Tests setting and changing optimizers, gradients that are not finite, and norm clipping.

use gradmill::{DType, Error, InitOptions, Mode, NDArray, Optimizer, Schedule};

use crate::support::*;

/// Three slices, so that every server holds some.
const LARGE: usize = 700_000;

#[test]
fn a_new_rate_applies_at_its_round_on_every_server_and_keeps_the_momentum() {
    Job::new(2, 3).start().run(|kv| {
        let (weights, gradient) = (filled(LARGE, 0.0), filled(LARGE, 0.5));
        kv.init("w", &weights).unwrap();
        kv.set_optimizer(Optimizer::sgd(1.0).momentum(0.5)).unwrap();
        for _ in 0..3 {
            kv.push("w", &gradient).unwrap();
        }
        // A round uses the settings of its lowest rank.
        kv.set_learning_rate(if kv.rank() == 0 { 0.25 } else { 99.0 }).unwrap();
        kv.pushpull("w", &gradient, &weights).unwrap();
        assert!(values(&weights) == vec![-(1.0 + 1.5 + 1.75 + 0.25 * 1.875); LARGE]);
    });
}

#[test]
fn each_key_follows_its_own_rule() {
    Job::new(2, 2).start().run(|kv| {
        let (keys, one) = (["adam", "sgd", "frozen", "plain", "later"], array(&[1.0]));
        kv.init(&keys[..3], [&one; 3]).unwrap();
        kv.init_with("plain", &one, InitOptions::new().optimizer(None)).unwrap();
        kv.set_optimizer_for("sgd", Optimizer::sgd(1.0)).unwrap();
        kv.set_optimizer_for("frozen", Optimizer::ftrl(1.0).lr_mult(0.0)).unwrap();
        kv.set_optimizer(Optimizer::adam(0.25)).unwrap();
        kv.init("later", &one).unwrap();
        kv.set_learning_rate_for("later", 0.5).unwrap();
        assert_refused(kv.set_optimizer_for(["adam", "typo"], Optimizer::sgd(9.0)), &["\"typo\""]);
        assert_refused(
            kv.set_learning_rate_for(["adam", "plain"], 9.0),
            &["\"plain\" has no optimizer"],
        );

        kv.push(keys, [&array(&[2.0]); 5]).unwrap();
        for (key, expected) in keys.into_iter().zip([0.75, -3.0, 1.0, 4.0, 0.5]) {
            assert!((first(kv, key) - expected).abs() < 1e-6, "{key}: {}", first(kv, key));
        }
    });
}

#[test]
fn a_nan_names_key_round_and_worker_and_touches_neither_weights_nor_state() {
    Job::new(2, 2).start().run(|kv| {
        let hit = filled(LARGE, 1.0);
        let clean = filled(LARGE, 1.0);
        let gradient = array(&noise(LARGE, 1));
        kv.init(["hit", "clean"], [&hit, &clean]).unwrap();
        kv.set_optimizer(Optimizer::adam(0.1)).unwrap();
        kv.pushpull(["hit", "clean"], [&gradient; 2], [&hit, &clean]).unwrap();

        let bad = gradient.copy().unwrap();
        if kv.rank() == 1 {
            bad.slice(5..6).unwrap().fill(f64::NAN).unwrap();
        }
        assert_refused(
            kv.pushpull("hit", &bad, &hit),
            &["key \"hit\", round 1", "worker 1 is not finite"],
        );
        assert!(values(&hit).iter().all(|weight| weight.is_finite()));

        // The skipped round has changed no slice's weights or step count.
        kv.pushpull(["hit", "clean"], [&gradient; 2], [&hit, &clean]).unwrap();
        assert!(values(&hit) == values(&clean));
    });
}

#[test]
fn the_error_of_a_call_that_nobody_waits_for_is_reported_once() {
    let kv = local();
    let nan = array(&[f32::NAN]);
    let out = array(&[0.0]);
    kv.init_with(["a", "b"], [&out, &out], InitOptions::new().optimizer(Optimizer::sgd(1.0)))
        .unwrap();
    kv.push(["a", "b"], [&nan, &nan]).unwrap();
    assert_refused(kv.pull("a", &out), &["key \"a\", round 0"]);
    kv.pull("a", &out).unwrap();

    // The output holds valid weights all the same, so work that is queued behind it goes on.
    drop(kv.pushpull_async("a", &nan, &out).unwrap());
    assert_eq!(values(&out.add(5.0).unwrap()), [5.0]);
    assert_refused(kv.flush("a"), &["key \"a\", round 1"]);
    kv.flush("a").unwrap();
    assert_refused(kv.close(), &["key \"b\", round 0"]);
}

#[test]
fn nonsense_is_refused_where_it_is_set_and_leaves_the_optimizer_as_it_was() {
    let (kv, one) = (local(), array(&[1.0]));
    kv.init("w", &one).unwrap();
    kv.init("counts", &NDArray::zeros(&[1], DType::I64).unwrap()).unwrap();
    kv.init_with("free", &one, InitOptions::new().mode(Mode::Async)).unwrap();
    assert_refused(kv.set_learning_rate(0.1), &["no default optimizer"]);
    kv.set_optimizer(Optimizer::sgd(Schedule::from_fn(|round| 0.5 - round as f64))).unwrap();

    assert_refused(kv.set_optimizer(Optimizer::adam(0.1).betas((1.0, 0.9))), &["betas"]);
    assert_refused(kv.set_learning_rate(-1.0), &["lr", "-1"]);
    assert_refused(
        kv.set_optimizer_for("counts", Optimizer::sgd(1.0)),
        &["i64", "cannot be optimized"],
    );
    assert_refused(
        kv.set_optimizer(Optimizer::sgd(1.0).clip_norm(1.0)),
        &["\"free\"", "async", "clip_norm"],
    );
    kv.push("w", &one).unwrap();
    assert_refused(kv.push("w", &one), &["key \"w\", round 1", "lr", "-0.5"]);
    assert_eq!(first(&kv, "w"), 0.5);
    kv.close().unwrap();
}

#[test]
fn l1_pulls_weights_towards_zero_and_a_new_family_starts_afresh() {
    let kv = local();
    let weights = array(&[2.0, -2.0, 0.0]);
    let zeros = filled(3, 0.0);
    kv.init("w", &weights).unwrap();
    kv.set_optimizer(Optimizer::sgd(1.0).momentum(0.5).l1(0.25).weight_decay(0.125)).unwrap();
    kv.pushpull("w", &zeros, &weights).unwrap();
    assert_eq!(values(&weights), [1.5, -1.5, 0.0]);
    kv.set_optimizer(Optimizer::adagrad(1.0)).unwrap();
    kv.pushpull("w", &filled(3, 3.0), &weights).unwrap();
    assert_eq!(values(&weights), [0.5, -2.5, -1.0]);
    kv.close().unwrap();
}

#[test]
fn a_joint_norm_is_that_of_the_summed_gradients_on_any_number_of_servers() {
    const LENGTHS: [usize; 3] = [LARGE, 40, 9];
    let run = |servers| {
        Job::new(2, servers).start().run(move |kv| {
            let weights = LENGTHS.map(|length| filled(length, 0.0));
            let order = if servers == 1 { [0, 1, 2] } else { [2, 1, 0] };
            for key in order {
                kv.init(key, &weights[key]).unwrap();
            }
            kv.set_optimizer(Optimizer::sgd(1.0).clip_norm(100.0)).unwrap();
            kv.set_optimizer_for(2, Optimizer::sgd(1.0).clip_norm(3.0)).unwrap();
            let push = |key: usize| {
                kv.pushpull_async(
                    key,
                    &array(&noise(LENGTHS[key], kv.rank().into())),
                    &weights[key],
                )
                .unwrap()
            };
            for pending in order.map(push) {
                pending.wait().unwrap();
            }
            weights.each_ref().map(values)
        })
    };
    let weights = run(1);
    assert!(weights == run(3));

    let sum = |key: usize| {
        noise(LENGTHS[key], 0)
            .into_iter()
            .zip(noise(LENGTHS[key], 1))
            .map(|(a, b)| f64::from(a + b))
    };
    for (group, limit) in [(0..2, 100.0), (2..3, 3.0)] {
        let norm = group.clone().flat_map(sum).map(|x| x * x).sum::<f64>().sqrt();
        let mut pairs = group.flat_map(|key| sum(key).zip(&weights[0][key]));
        assert!(pairs.all(|(sum, &weight)| (f64::from(weight) + sum * limit / norm).abs()
            <= 1e-6 * f64::from(weight).abs()));
    }
}

#[test]
fn a_group_skips_together_and_goes_on_when_its_lowest_rank_leaves() {
    Job::new(2, 2).start().run(|kv| {
        let (keys, outs) = (["a", "b"], [array(&[0.0]), array(&[0.0])]);
        let clipped = Optimizer::sgd(1.0).clip_norm(5.0).convention(gradmill::Convention::Singa);
        kv.init_with(keys, &outs, InitOptions::new().optimizer(clipped)).unwrap();
        let result = kv.pushpull(keys, [&array(&[1.0]), &array(&[f32::INFINITY])], &outs);
        assert!(matches!(result, Err(Error::NotFinite { key, round: 0, worker: Some(0) }) if key == "b".into()));
        assert_eq!(outs.each_ref().map(values), [[0.0], [0.0]]);
        if kv.rank() == 1 {
            kv.pushpull(keys, [&array(&[6.0]), &array(&[8.0])], &outs).unwrap();
            assert_eq!(outs.each_ref().map(values), [[-3.0], [-4.0]]);
            kv.abstain("a").unwrap();
            kv.pushpull("b", &array(&[-10.0]), &outs[1]).unwrap();
            assert_eq!([first(kv, "a"), first(kv, "b")], [-3.0, 1.0]);
        }
    });
}

#[test]
fn waiting_on_part_of_a_group_is_an_error_and_not_a_hang() {
    let kv = local();
    let one = array(&[1.0]);
    let out = array(&[0.0]);
    kv.init(["a", "b"], [&one, &one]).unwrap();
    kv.set_optimizer(Optimizer::sgd(1.0).clip_norm(100.0)).unwrap();
    let partial = ["key \"a\" shares a clip_norm with key \"b\""];
    assert_refused(kv.pushpull("a", &one, &out), &partial);
    assert_refused(kv.pushpull_async("a", &one, &out).unwrap().wait(), &partial);
    assert_refused(out.wait(), &partial);
    assert_refused(out.copy().unwrap().sqrt().unwrap().wait(), &partial);
    assert_refused(kv.get("a"), &partial);
    assert_refused(kv.flush("a"), &partial);
    assert_refused(kv.push("a", &one), &partial);
    assert_refused(kv.init("c", &one), &partial);
    assert_refused(kv.set_optimizer(Optimizer::sgd(1.0)), &partial);
    kv.push("b", &one).unwrap();
    assert_eq!((values(&out), first(&kv, "b")), (vec![0.0], 0.0));

    kv.push("a", &one).unwrap();
    assert_refused(kv.close(), &partial);
}
