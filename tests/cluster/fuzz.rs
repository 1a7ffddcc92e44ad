//! Seeded fuzzing of the files that gradmill reads. `FUZZ_SEEDS=0..20000` searches further.
//! Messages are fuzzed in the simulation, and frames and codecs beside their code.

use std::path::Path;

use clap::{Args, FromArgMatches};
use gradmill::Error;
use gradmill::cli::train::{self, Dataset};
use rand::seq::{IndexedMutRandom, IndexedRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::checkpoints::{self, FIXTURE_LENGTH, files_in};
use crate::support::*;

/// `case` says whether its input was taken. Some must be, and some must not, or it tests little.
fn fuzz(mut case: impl FnMut(&mut ChaCha8Rng) -> bool) {
    let chosen = std::env::var("FUZZ_SEEDS").unwrap_or("0..150".into());
    let (start, end) = chosen.split_once("..").unwrap();
    let taken = Vec::from_iter((start.parse().unwrap()..end.parse().unwrap()).map(|seed| {
        println!("seed {seed}");
        case(&mut ChaCha8Rng::seed_from_u64(seed))
    }));
    assert!(taken.len() < 100 || taken.contains(&true) && taken.contains(&false));
}

fn change_bytes(bytes: &mut Vec<u8>, words: &[&[u8]], rng: &mut ChaCha8Rng) {
    for _ in 0..rng.random_range(1..4) {
        let start = rng.random_range(0..=bytes.len());
        let (word, byte) = (*words.choose(rng).unwrap(), [rng.random()]);
        let (removed, added) = match rng.random_range(0..8) {
            0 => (usize::MAX, &[][..]),
            1 => (1, &byte[..]),
            2..5 => (word.len(), word),
            _ => (rng.random_range(0..3), word),
        };
        bytes.splice(start..start.saturating_add(removed).min(bytes.len()), added.iter().copied());
    }
}

/// Whatever can be read must also train, or be refused with a reason.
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
    let (words, file) = (
        Vec::from_iter(words.split('|').map(str::as_bytes)),
        tempfile::NamedTempFile::new().unwrap(),
    );
    fuzz(|rng| {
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
    fuzz(|rng| {
        let (width, mut files) = (*[0, 2, 2, 2].choose(rng).unwrap(), Vec::new());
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
        files
            .iter()
            .for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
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

/// Copies the fixture with one change, and makes every checksum fit, so that it gets past them.
fn forge(target: &Path, rng: &mut ChaCha8Rng) {
    let source = checkpoints::fixtures().join("format-1");
    for file in files_in(&source) {
        let copy = target.join(file.strip_prefix(&source).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
    let envelope: Value =
        serde_json::from_slice(&std::fs::read(source.join("manifest.json")).unwrap()).unwrap();
    let mut manifest = envelope["checkpoint"].clone();
    let data = target.join(format!("data-{}", manifest["id"].as_str().unwrap()));
    let records = ["/contents/files/0", "/contents/files/1", "/contents/notes/rounds/0/0"];
    match records.get(rng.random_range(0..5)).map(|place| manifest.pointer_mut(place).unwrap()) {
        None => change_json(&mut manifest, rng),
        Some(record) => {
            let file = data.join(record["name"].as_str().unwrap());
            let bytes = std::fs::read(&file).unwrap();
            let has_tensors = file.extension().is_some();
            let (head, rest) = bytes.split_at(record["checked_bytes"].as_u64().unwrap() as usize);
            let mut json = serde_json::from_slice(&head[8 * usize::from(has_tensors)..]).unwrap();
            change_json(&mut json, rng);
            let mut head = json.to_string().into_bytes();
            if has_tensors {
                head.splice(..0, (head.len() as u64).to_le_bytes());
            }
            record["bytes"] = (head.len() + rest.len()).into();
            record["checked_bytes"] = head.len().into();
            record["crc32"] = crc32fast::hash(&head).into();
            std::fs::write(file, [&head, rest].concat()).unwrap();
        }
    }
    let crc32 = crc32fast::hash(manifest.to_string().as_bytes());
    std::fs::write(
        target.join("manifest.json"),
        json!({"format": 1, "crc32": crc32, "checkpoint": manifest}).to_string(),
    )
    .unwrap();
}

#[test]
fn checkpoint() {
    let (folder, exported) = (tempdir().unwrap(), tempdir().unwrap());
    let mut job = checkpoints::job_in(&folder, 1, 2).start();
    let kv = job.worker(0, |kv| kv).join();
    checkpoints::create(&kv, FIXTURE_LENGTH);
    let output = exported.path().join("model.safetensors");
    fuzz(|rng| {
        forge(&folder.path().join("forged"), rng);
        for command in [
            &["checkpoint", "list"][..],
            &["checkpoint", "export", "forged", output.to_str().unwrap()],
        ] {
            let mut process = gradmill(command, &job.config);
            assert!(matches!(process.wait().code(), Some(0 | 1)), "{}", process.stderr());
        }
        let loaded = kv.load("forged");
        assert!(matches!(loaded, Ok(_) | Err(Error::Checkpoint(_))), "{loaded:?}");
        checkpoints::train(&kv, FIXTURE_LENGTH, 0..1);
        loaded.is_ok()
    });
    kv.close().unwrap();
    job.expect_success();
    assert!(job.nodes.iter().all(|node| !node.stderr().contains("panicked")));
}
