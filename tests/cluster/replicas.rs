//! Tests that the loss of a server changes no result when every shard has two replicas.

use gradmill::{
    DType, InitOptions, KVStore, Mode, NodeId, Optimizer, Reader, RowInit, TableOptions,
};
use rustix::process::Signal;
use tempfile::tempdir;

use crate::checkpoints::job_in;
use crate::support::*;

/// Three slices, the last of them short.
const LARGE: usize = 600_000;

fn replicated(job: Job) -> Job {
    job.with("GRADMILL_REPLICAS", 2)
}

/// Runs `work` on two workers while each server in turn is killed and restarted. The first server
/// is then killed for good. Returns the number of rounds, and the workers' results.
fn despite_kills<T: Send + 'static>(
    mut job: Job,
    work: fn(&KVStore, &RoundLoop) -> T,
) -> (u64, Vec<T>) {
    let round_loop = RoundLoop::until(u64::MAX);
    let workers = [0, 1].map(|rank| {
        let round_loop = round_loop.clone();
        job.worker(rank, move |kv| {
            let result = work(&kv, &round_loop);
            kv.close().unwrap();
            result
        })
    });
    for rank in (0..job.nodes.len() as u32 - 1).chain([0]) {
        round_loop.await_rounds();
        job.restart(NodeId::server(rank));
        job.await_repair();
    }
    round_loop.await_rounds();
    drop(job.nodes.remove(2));
    let rounds = round_loop.finish();
    let results = workers.map(Running::join).into();
    job.expect_success();
    (rounds, results)
}

#[test]
fn pushes_without_rounds_add_up_exactly_across_kills() {
    let (rounds, totals) = despite_kills(replicated(Job::new(2, 3)).start(), |kv, round_loop| {
        let adding = |mode| InitOptions::new().mode(mode).optimizer(Optimizer::sgd(1.0));
        kv.init_with("async", &filled(LARGE, 0.0), adding(Mode::Async)).unwrap();
        kv.init_with("stale", &filled(3, 0.0), adding(Mode::Stale(2))).unwrap();
        kv.init_table("table", TableOptions::new(2).with(adding(Mode::Async))).unwrap();
        let ids = Vec::from_iter(0..200);
        for _ in round_loop.rounds() {
            kv.push("async", &filled(LARGE, -1.0)).unwrap();
            kv.push_rows("table", &ids, &filled(400, -1.0).reshape(&[200, 2]).unwrap()).unwrap();
            kv.pushpull("stale", &filled(3, -1.0), &filled(3, 0.0)).unwrap();
            kv.flush_all().unwrap();
        }
        kv.barrier().unwrap();
        let all = [kv.get("async"), kv.get("stale"), kv.get_rows("table", &ids)];
        Vec::from_iter(all.iter().flat_map(|array| values(array.as_ref().unwrap())))
    });
    assert!(totals.concat().iter().all(|&total| total == 2.0 * rounds as f32));
}

#[test]
fn steps_count_once_and_whole_across_kills() {
    let (steps, totals) = despite_kills(replicated(Job::new(2, 3)).start(), |kv, round_loop| {
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        kv.init("w", &filled(LARGE, 0.0)).unwrap();
        kv.init_table("table", TableOptions::new(2)).unwrap();
        let ids = Vec::from_iter(0..200);
        for (_, step) in round_loop.rounds().zip(kv.steps(u64::MAX)) {
            kv.push("w", &filled(LARGE, -1.0)).unwrap();
            kv.push_rows("table", &ids, &filled(400, -1.0).reshape(&[200, 2]).unwrap()).unwrap();
            step.unwrap().commit().unwrap();
        }
        [kv.get("w"), kv.get_rows("table", &ids)].map(|array| values(&array.unwrap())).concat()
    });
    assert!(totals.concat().iter().all(|&total| total == 2.0 * steps as f32));
}

/// Trains keys of every kind, with optimizer state and with gradients that depend on the weights.
pub fn train(kv: &KVStore, round_loop: &RoundLoop) -> Vec<u64> {
    kv.set_optimizer(Optimizer::adam(0.01)).unwrap();
    kv.init("half", &filled(LARGE, 1.0).cast(DType::Bf16).unwrap()).unwrap();
    kv.init(["clipped a", "clipped b", "plain"], &[300, 7, 5].map(|length| filled(length, 1.0)))
        .unwrap();
    kv.set_optimizer_for(
        ["clipped a", "clipped b"],
        Optimizer::sgd(0.1).momentum(0.9).clip_norm(10.0),
    )
    .unwrap();
    kv.set_optimizer_for("plain", None).unwrap();
    kv.set_compression_for("clipped a", gradmill::Compression::new().push(gradmill::Codec::Int8))
        .unwrap();
    kv.init("rows", &filled(40, 1.0).reshape(&[10, 4]).unwrap()).unwrap();
    // Wide rows, so that a push and a copy of one partition each take several messages.
    kv.init_table("table", TableOptions::new(100_000).init(RowInit::Normal, 0.5)).unwrap();
    let together =
        Vec::from_iter((0..).filter(|&id| gradmill_common::table::partition_of(id) == 3).take(5));

    for round in round_loop.rounds() {
        let seed = 2 * round + u64::from(kv.rank());
        let gradient = |key| {
            let weights = kv.get(key).unwrap();
            let noise = array(&noise(5, seed).repeat(LARGE / 5)[..weights.layout().elements()]);
            weights.add(&noise.cast(weights.dtype()).unwrap()).unwrap()
        };
        let keys = ["half", "clipped a", "clipped b", "plain"];
        kv.push(keys, &keys.map(gradient)).unwrap();
        for (key, ids) in
            [("rows", &[round % 10, 3][..]), ("table", &together[seed as usize % 3..])]
        {
            kv.push_rows(key, ids, &kv.get_rows(key, ids).unwrap()).unwrap();
        }
        if round % 4 == 1 && kv.rank() == 0 {
            kv.set_rows(
                "table",
                &[round << 32],
                &filled(100_000, 2.0).reshape(&[1, 100_000]).unwrap(),
            )
            .unwrap();
        }
    }
    let ids = [&together[..], &[1 << 32, 5 << 32]].concat();
    let arrays = ["half", "clipped a", "clipped b", "plain", "rows"]
        .map(|key| kv.get(key))
        .into_iter()
        .chain([kv.get_rows("table", &ids)]);
    arrays
        .flat_map(|array| array.unwrap().cast(DType::F64).unwrap().to_vec::<f64>().unwrap())
        .map(f64::to_bits)
        .collect()
}

pub fn kills_change_no_bit(job: Job) {
    let (rounds, results) = despite_kills(replicated(job).start(), train);
    assert!(results == Job::new(2, 1).start().run(move |kv| train(kv, &RoundLoop::until(rounds))));
}

#[test]
fn keys_of_every_kind_keep_their_bits_across_kills() {
    kills_change_no_bit(Job::new(2, 2).with("GRADMILL_CONNECTIONS", 2));
}

#[test]
fn saves_and_loads_survive_kills() {
    let folder = tempdir().unwrap();
    let job = replicated(job_in(&folder, 2, 2)).with("GRADMILL_CHECKPOINT_KEEP", 2);
    despite_kills(job.start(), |kv, round_loop| {
        let adding = InitOptions::new().optimizer(Optimizer::sgd(1.0));
        kv.init_with("w", &filled(LARGE, 0.0), adding.clone()).unwrap();
        kv.init_table("table", TableOptions::new(1).with(adding)).unwrap();
        let add = |id: u64| {
            kv.push("w", &filled(LARGE, -1.0)).unwrap();
            kv.push_rows("table", &[id], &filled(1, -1.0).reshape(&[1, 1]).unwrap()).unwrap();
        };
        for round in round_loop.rounds() {
            add(0);
            kv.save(&format!("round {round}"), &[kv.rank() as u8]).unwrap();
            add(1);
            assert_eq!(kv.load("latest").unwrap(), [kv.rank() as u8]);
            let expected = 2.0 * (round + 1) as f32;
            assert!(values(&kv.get("w").unwrap()).iter().all(|&value| value == expected));
            assert_eq!(values(&kv.get_rows("table", &[0, 1]).unwrap()), [expected, 0.0]);
        }
    });
}

#[test]
fn a_frozen_server_is_replaced_and_on_waking_fenced() {
    let mut job = replicated(Job::new(1, 2)).with("PS_HEARTBEAT_TIMEOUT", 3).start();
    let kv = job.worker(0, |kv| kv).join();
    kv.init_with("w", &filled(LARGE, 0.0), InitOptions::new().optimizer(Optimizer::sgd(1.0)))
        .unwrap();
    let reader = Reader::connect_with(&job.config).unwrap();
    let mut sleeper = job.nodes.remove(1);
    sleeper.signal(Signal::STOP);
    kv.push("w", &filled(LARGE, -1.0)).unwrap();
    assert_eq!(values(&kv.get("w").unwrap()), vec![1.0; LARGE]);
    assert_eq!(values(&reader.get("w").unwrap()), vec![1.0; LARGE]);
    assert_eq!(kv.num_dead_nodes(NodeId::server(0), DEADLINE).unwrap(), 1);
    assert_mentions(
        gradmill(&["status"], &job.config).success(),
        &["without a whole backup: 2", "server 0  lost"],
    );

    sleeper.signal(Signal::CONT);
    assert_mentions(sleeper.failure(), &["the job goes on without this node"]);
    kv.close().unwrap();
    job.expect_success();
}

#[test]
fn a_second_loss_before_the_repair_fails_the_job_by_name() {
    let mut job = replicated(Job::new(1, 2)).start();
    let kv = job.worker(0, |kv| kv).join();
    kv.init("w", &filled(LARGE, 0.0)).unwrap();
    job.nodes[1].kill();
    kv.get("w").unwrap();
    job.nodes[2].kill();
    assert_refused(kv.get("w"), &["server 1 was lost", "the only whole copy"]);
}

#[test]
fn replicas_need_two_servers_and_the_scheduler_s_consent() {
    assert_mentions(
        gradmill(&["scheduler"], &replicated(Job::new(1, 1)).config).failure(),
        &["GRADMILL_REPLICAS", "at least 2 servers"],
    );
    let job = Job::new(1, 2).start();
    let result =
        KVStore::create_with("dist_sync", &job.config.clone().with("GRADMILL_REPLICAS", 2));
    assert_refused(result, &["GRADMILL_REPLICAS is 2, but the scheduler's is 1"]);
}
