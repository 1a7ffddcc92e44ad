//! Seeded fuzzing of the files that gradmill reads. `FUZZ_SEEDS=0..20000` searches further.
//! Messages are fuzzed in the simulation, and frames and codecs beside their code.

use std::path::Path;

use clap::{Args, FromArgMatches};
use gradmill::cli::train::{self, Dataset};
use gradmill::{Error, KVStore, Reader};
use rand::seq::{IndexedMutRandom, IndexedRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::checkpoints::{self, FIXTURE_LENGTH, files_in};
use crate::deltas;
use crate::support::*;

/// Runs `case`, which returns whether its input was accepted, with each seed. Some inputs must be
/// accepted and some refused, or else the fuzzing would test little.
fn fuzz(usual_seeds: u64, mut case: impl FnMut(&mut ChaCha8Rng) -> bool) {
    let chosen = std::env::var("FUZZ_SEEDS").unwrap_or(format!("0..{usual_seeds}"));
    let (start, end) = chosen.split_once("..").unwrap();
    let taken = Vec::from_iter((start.parse().unwrap()..end.parse().unwrap()).map(|seed| {
        println!("seed {seed}");
        case(&mut ChaCha8Rng::seed_from_u64(seed))
    }));
    assert!(taken.len() < 40 || taken.contains(&true) && taken.contains(&false));
}

fn change_bytes(bytes: &mut Vec<u8>, words: &[&[u8]], rng: &mut ChaCha8Rng) {
    for _ in 0..rng.random_range(1..4) {
        let start = rng.random_range(0..=bytes.len());
        let word = *words.choose(rng).unwrap();
        let byte = [rng.random()];
        let (removed, added) = match rng.random_range(0..8) {
            0 => (usize::MAX, &[][..]),
            1 => (1, &byte[..]),
            2..5 => (word.len(), word),
            _ => (rng.random_range(0..3), word),
        };
        bytes.splice(start..start.saturating_add(removed).min(bytes.len()), added.iter().copied());
    }
}

/// Returns whether the data was accepted. Data that can be read must also train, or be refused with
/// a reason.
fn trains(path: &Path, model: &str) -> bool {
    let matches = train::Options::augment_args(clap::Command::new("train")).get_matches_from([
        "train",
        "--epochs=1",
        "--model",
        model,
    ]);
    let options = train::Options::from_arg_matches(&matches).unwrap();
    let Ok(data) = Dataset::load(Some(path), options.model) else { return false };
    let kv = local();
    let result = train::run(&kv, &data, &options).map(drop);
    let closed = kv.close();
    assert!(!matches!(result.clone().and(closed), Err(Error::Operation { .. } | Error::Job(_))));
    result.is_ok()
}

#[test]
fn libsvm() {
    let words =
        "0|-1|.|:| |\n|\r|#|qid:|1e38|1e-45|1e999|nan|4294967296|18446744073709551615|\u{feff}|é";
    let words = Vec::from_iter(words.split('|').map(str::as_bytes));
    let file = tempfile::NamedTempFile::new().unwrap();
    fuzz(150, |rng| {
        let rows = (0..12).map(|row| format!("{} 1:{row} {}:0.5\n", row % 2, 2 + row % 3));
        let mut bytes = String::from_iter(rows).into_bytes();
        change_bytes(&mut bytes, &words, rng);
        std::fs::write(&file, bytes).unwrap();
        trains(file.path(), ["mlp", "logistic"].choose(rng).unwrap())
    });
}

#[test]
fn idx() {
    let words: [&[u8]; 6] = [&[0], &[1], &[255], &[0; 4], &[255; 4], &[0x1f, 0x8b, 8]];
    let folder = tempdir().unwrap();
    fuzz(150, |rng| {
        let width = *[0, 2, 2, 2].choose(rng).unwrap();
        let mut files = Vec::new();
        for part in ["train", "t10k"] {
            let count = *[0, 1, 4, 4, 4].choose(rng).unwrap();
            let header = |sizes: &[u8]| {
                [[0, 0, 8, sizes.len() as u8]]
                    .into_iter()
                    .chain(sizes.iter().map(|&size| [0, 0, 0, size]))
                    .flatten()
                    .collect::<Vec<_>>()
            };
            files.push((
                format!("{part}-images-idx3-ubyte"),
                [header(&[count, 3, width]), (0..count * 3 * width).collect()].concat(),
            ));
            files.push((
                format!("{part}-labels-idx1-ubyte"),
                [header(&[count]), (0..count).collect()].concat(),
            ));
        }
        if rng.random_bool(0.8) {
            change_bytes(&mut files.choose_mut(rng).unwrap().1, &words, rng);
        }
        for (name, bytes) in &files {
            std::fs::write(folder.path().join(name), bytes).unwrap();
        }
        trains(folder.path(), ["mlp", "logistic"].choose(rng).unwrap())
    });
}

/// Changes one value, at any depth, also within strings that hold JSON.
fn change_json(value: &mut Value, rng: &mut ChaCha8Rng) {
    let edges = json!([
        0,
        1,
        2,
        3,
        64,
        -1,
        0.5,
        1e300,
        1_u64 << 32,
        1_u64 << 62,
        u64::MAX,
        null,
        "",
        "../x",
        "adam",
        "table",
        "f64",
        "I32",
        [],
        [0],
        {}
    ]);
    match value {
        Value::Array(all) if !all.is_empty() && rng.random_bool(0.95) => {
            let at = rng.random_range(0..all.len());
            match rng.random_range(0..10) {
                0 => drop(all.remove(at)),
                1 => all.push(all[at].clone()),
                _ => change_json(&mut all[at], rng),
            }
        }
        Value::Object(all) if !all.is_empty() && rng.random_bool(0.98) => {
            let mut fields = Vec::from_iter(all.values_mut());
            let larger = |field: &&mut Value| field.to_string().len();
            change_json(fields.choose_weighted_mut(rng, larger).unwrap(), rng)
        }
        Value::String(text) if text.starts_with('[') => {
            let mut inner = serde_json::from_str(text).unwrap();
            change_json(&mut inner, rng);
            *text = inner.to_string();
        }
        _ => value.clone_from(edges.as_array().unwrap().choose(rng).unwrap()),
    }
}

fn copy_fixture(name: &str, target: &Path) {
    let source = checkpoints::fixtures().join(name);
    for file in files_in(&source) {
        let copy = target.join(file.strip_prefix(&source).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
}

/// Changes one thing in a checkpoint, and then makes every checksum fit, so that the change gets
/// past them.
fn forge(checkpoint: &Path, rng: &mut ChaCha8Rng) {
    let files = files_in(checkpoint);
    let mut envelope: Value =
        serde_json::from_slice(&std::fs::read(checkpoint.join("manifest.json")).unwrap()).unwrap();
    let manifest = &mut envelope["checkpoint"];
    let records = ["/contents/files/0", "/contents/files/1", "/contents/notes/rounds/0/0"];
    match records.get(rng.random_range(0..5)) {
        None => change_json(manifest, rng),
        Some(place) => {
            let record = manifest.pointer_mut(place).unwrap();
            let file = files.iter().find(|file| file.ends_with(record["name"].as_str().unwrap()));
            forge_file(file.unwrap(), record, rng);
        }
    }
    envelope["crc32"] = crc32fast::hash(envelope["checkpoint"].to_string().as_bytes()).into();
    for file in files.iter().filter(|file| file.ends_with("manifest.json")) {
        std::fs::write(file, envelope.to_string()).unwrap();
    }
}

/// Changes a file of a checkpoint, and updates its `record` in the manifest.
fn forge_file(file: &Path, record: &mut Value, rng: &mut ChaCha8Rng) {
    let mut head = std::fs::read(file).unwrap();
    let mut tensors = head.split_off(record["checked_bytes"].as_u64().unwrap() as usize);
    // A safetensors file starts with the length of its header. A note is JSON alone.
    let length_bytes = if file.extension().is_some() { 8 } else { 0 };
    let mut header = serde_json::from_slice(&head[length_bytes..]).unwrap();
    if tensors.is_empty() || rng.random() {
        change_json(&mut header, rng);
    } else {
        change_tensor(&mut header, &mut tensors, rng);
    }

    let header = header.to_string().into_bytes();
    let head = [&(header.len() as u64).to_le_bytes()[..length_bytes], &header].concat();
    record["bytes"] = (head.len() + tensors.len()).into();
    record["checked_bytes"] = head.len().into();
    record["crc32"] = crc32fast::hash(&head).into();
    std::fs::write(file, [head, tensors].concat()).unwrap();
}

/// Overwrites some bytes of one tensor, such as a list of ids, ages or removed rows, and updates
/// the checksum of its part.
fn change_tensor(header: &mut Value, tensors: &mut [u8], rng: &mut ChaCha8Rng) {
    let mut ranges = Vec::new();
    for (name, tensor) in header.as_object().unwrap() {
        if let Some((part, _)) = name.split_once('.') {
            let [start, end] =
                [0, 1].map(|at| tensor["data_offsets"][at].as_u64().unwrap() as usize);
            ranges.extend((start < end).then_some((part.parse::<usize>().unwrap(), start..end)));
        }
    }
    let (part, range) = ranges.choose(rng).unwrap().clone();
    let start = rng.random_range(range.clone());
    tensors[start..range.end.min(start + rng.random_range(1..=8))]
        .fill(*[0, 1, 0x7f, 0xff].choose(rng).unwrap());

    ranges.retain(|(other, _)| *other == part);
    ranges.sort_by_key(|(_, range)| range.start);
    let bytes = Vec::from_iter(ranges.into_iter().map(|(_, range)| &tensors[range])).concat();
    let labels = &mut header["__metadata__"]["parts"];
    let mut parts: Value = serde_json::from_str(labels.as_str().unwrap()).unwrap();
    parts[part]["crc32"] = crc32fast::hash(&bytes).into();
    *labels = parts.to_string().into();
}

/// Forges one checkpoint of a `chain` of fixtures. The last of them must then list, export, open
/// and load or else be refused with a reason, and training must go on either way.
fn fuzz_checkpoints(chain: &[&str], create: impl Fn(&KVStore), train: impl Fn(&KVStore)) {
    let folder = tempdir().unwrap();
    let exported = tempdir().unwrap();
    let mut job = checkpoints::job_in(&folder, 1, 2).start();
    let kv = job.worker(0, |kv| kv).join();
    create(&kv);
    let name = chain[chain.len() - 1];
    let output = exported.path().join("model.safetensors");
    let export = ["checkpoint", "export", name, output.to_str().unwrap()];
    fuzz(50, |rng| {
        for link in chain {
            copy_fixture(link, &folder.path().join(link));
        }
        forge(&folder.path().join(chain.choose(rng).unwrap()), rng);
        for command in [&["checkpoint", "list"][..], &export] {
            let mut process = gradmill(command, &job.config);
            assert!(matches!(process.wait().code(), Some(0 | 1)), "{}", process.stderr());
        }
        let opened = Reader::open_checkpoint_with(name, &job.config);
        assert!(!matches!(opened, Err(Error::Operation { .. } | Error::Job(_))), "{opened:?}");
        let loaded = kv.load(name);
        assert!(matches!(loaded, Ok(_) | Err(Error::Checkpoint(_))), "{loaded:?}");
        train(&kv);
        // Weights that the forgery has made infinite skip their rounds.
        let flushed = kv.flush_all();
        assert!(!matches!(flushed, Err(Error::Operation { .. } | Error::Job(_))), "{flushed:?}");
        loaded.is_ok()
    });
    kv.close().unwrap();
    job.expect_success();
    assert!(job.nodes.iter().all(|node| !node.stderr().contains("panicked")));
}

#[test]
fn checkpoint() {
    fuzz_checkpoints(
        &["format-1"],
        |kv| checkpoints::create(kv, FIXTURE_LENGTH),
        |kv| checkpoints::push_rounds(kv, FIXTURE_LENGTH, 0..1),
    );
}

#[test]
fn delta_of_tables_that_evict() {
    fuzz_checkpoints(
        &["format-3-base", "format-3-delta"],
        |kv| deltas::create(kv, 5),
        |kv| deltas::train(kv, 12..14),
    );
}
