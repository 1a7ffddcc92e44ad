//! From a checkpoint to files that need no gradmill: weights alone, each in its key's own type.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gradmill_checkpoint::{
    Checkpoint, Folder, Location, Name, Part, Progress, SavedKey, in_safetensors,
};
use gradmill_common::invalid;
use gradmill_common::table::ID_BYTES;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};

use super::pretrained::{Adapter, Pretrained};
use crate::{Error, Key, KeySpec, Result};

const SHARD_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub(in crate::cli) struct Options {
    /// The checkpoint, or "latest"
    name: String,
    /// The file for the dense keys. A table goes beside it, into files that end in
    /// ".table-N-SHARD.safetensors"
    #[arg(value_name = "FILE")]
    output: PathBuf,
    /// Only these keys, with commas between them. The default is all that have no # in their name
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    keys: Option<Vec<String>>,
    /// Only keys that start with this, under the rest of their names
    #[arg(long, default_value = "", hide_default_value = true)]
    prefix: String,
    /// Make FILE a folder for from_pretrained, with this config.json of Transformers or
    /// adapter_config.json of PEFT
    #[arg(long, value_name = "JSON")]
    config: Option<PathBuf>,
    #[arg(skip)]
    adapter: Option<Adapter>,
}

/// What has been read of a key, and is not yet written.
struct Export {
    /// Among the tables.
    number: usize,
    shards: usize,
    ids: Vec<u8>,
    /// By slice. A table has only the first.
    weights: BTreeMap<usize, Vec<u8>>,
    is_found: Vec<bool>,
}

/// Returns a line for each file.
pub(super) async fn run(mut options: Options, location: Location) -> Result<String> {
    let pretrained = options.config.as_deref().map(Pretrained::read).transpose()?;
    options.adapter = pretrained.as_ref().and_then(Pretrained::adapter);
    let name = Name::try_from(options.name.clone())?;
    let checkpoint = Folder::open(&location)?.find(&name, |_| false).await?;
    let specs = choose(&checkpoint, &options)?;
    let in_folder = pretrained.map(|pretrained| pretrained.create(&options.output)).transpose()?;
    let (mut tables, mut lines, output) =
        (0.., Vec::new(), in_folder.as_ref().unwrap_or(&options.output));
    let mut start = |spec: &KeySpec| Export {
        number: spec.is_table().then(|| tables.next()).flatten().unwrap_or(0),
        shards: 0,
        ids: Vec::new(),
        weights: BTreeMap::new(),
        is_found: vec![false; spec.slices()],
    };
    let mut exports = BTreeMap::from_iter(specs.iter().map(|(key, spec)| (key, start(spec))));

    let take = |part: Part, _: &str| {
        let (spec, Some(export)) = (&specs[&part.key], exports.get_mut(&part.key)) else {
            return Ok(());
        };
        export.add(&part, spec)?;
        if spec.is_table() && export.ids.len() / ID_BYTES * spec.layout.bytes() >= SHARD_BYTES {
            lines.push(export.write_shard(spec, output, &checkpoint)?);
        }
        Ok(())
    };
    let progress = Progress::new(format!("exporting {}", checkpoint.name));
    checkpoint.read_parts(None, &progress, |key, _| specs.get(key), take).await?;

    let mut dense = Vec::new();
    for (spec, mut export) in specs.values().zip(exports.into_values()) {
        if let Some(slice) = export.is_found.iter().position(|is_found| !is_found) {
            return Err(checkpoint.lacks(&spec.key, slice));
        }
        if !spec.is_table() {
            dense.push((spec, Vec::from_iter(export.weights.into_values()).concat()));
        } else if !export.ids.is_empty() || export.shards == 0 {
            lines.push(export.write_shard(spec, output, &checkpoint)?);
        }
    }
    if !dense.is_empty() {
        let tensors = dense.iter().map(|(KeySpec { key, layout, .. }, bytes)| {
            (
                options.name_of(key).unwrap_or_default(),
                in_safetensors(layout.dtype()),
                layout.shape().into(),
                &bytes[..],
            )
        });
        write(output, tensors, [("format", "pt".into())])?;
        lines.push(format!("{}: {} dense keys", output.display(), dense.len()));
    }
    Ok(lines.join("\n"))
}

fn choose(checkpoint: &Checkpoint, options: &Options) -> Result<BTreeMap<Key, KeySpec>> {
    let keys = options.keys.as_deref();
    let mut by_name = BTreeMap::<_, &SavedKey>::new();
    for record in &checkpoint.manifest.contents.keys {
        let Some(name) = options.name_of(&record.key) else { continue };
        let is_wanted = keys.map_or(!name.contains('#'), |keys| keys.contains(&name));
        if let Some(twin) = is_wanted.then(|| by_name.insert(name, record)).flatten() {
            invalid!(
                "keys {} and {} would have one name; leave them out with --keys",
                twin.key,
                record.key
            );
        }
    }
    if let Some(name) = keys.into_iter().flatten().find(|&name| !by_name.contains_key(name)) {
        invalid!("checkpoint {} has no key {:?}", checkpoint.name, options.prefix.clone() + name);
    }
    if by_name.is_empty() && options.adapter.is_some() {
        invalid!("checkpoint {} has no adapter named \"default\"", checkpoint.name);
    }
    if by_name.is_empty() {
        invalid!("checkpoint {} has no key that starts with {:?}", checkpoint.name, options.prefix);
    }
    by_name.into_values().map(|record| Ok((record.key.clone(), record.spec()?))).collect()
}

impl Options {
    fn name_of(&self, key: &Key) -> Option<String> {
        let name = plain(key).strip_prefix(&self.prefix).map(String::from)?;
        // DDP puts this before the names of the model that it wraps.
        let name = name.strip_prefix("module.").filter(|_| self.config.is_some()).unwrap_or(&name);
        self.adapter.map_or_else(|| Some(name.into()), |adapter| adapter.name_of(name))
    }
}

impl Export {
    fn add(&mut self, part: &Part, spec: &KeySpec) -> Result<()> {
        let rounded = part.weights(spec.layout.dtype())?;
        let place = if spec.is_table() { 0 } else { part.slice };
        self.weights.entry(place).or_default().extend(&rounded[..]);
        self.ids.extend(&part.ids[..]);
        self.is_found[part.slice] |= part.delta.is_none();
        Ok(())
    }

    fn write_shard(
        &mut self,
        spec: &KeySpec,
        output: &Path,
        source: &Checkpoint,
    ) -> Result<String> {
        let (ids, rows) =
            (std::mem::take(&mut self.ids), self.weights.remove(&0).unwrap_or_default());
        let (count, KeySpec { key, layout, table, .. }) = (ids.len() / ID_BYTES, spec);
        let is_usual = output.extension().is_some_and(|extension| extension == "safetensors");
        let mut path = if is_usual { output.with_extension("") } else { output.into() };
        path.add_extension(format!("table-{}-{}.safetensors", self.number, self.shards));
        self.shards += 1;
        let tensors = [
            ("ids".into(), Dtype::U64, vec![count], &ids[..]),
            ("rows".into(), in_safetensors(layout.dtype()), vec![count, layout.elements()], &rows),
        ];
        let init = serde_json::json!(table).to_string();
        let source = format!("{} {}", source.name, source.id());
        write(&path, tensors, [("key", plain(key)), ("init", init), ("checkpoint", source)])?;
        Ok(format!("{}: {count} rows of table {key}", path.display()))
    }
}

fn write<'a>(
    path: &Path,
    tensors: impl IntoIterator<Item = (String, Dtype, Vec<usize>, &'a [u8])>,
    metadata: impl IntoIterator<Item = (&'static str, String)>,
) -> Result<()> {
    let view = |(name, dtype, shape, bytes)| Ok((name, TensorView::new(dtype, shape, bytes)?));
    let metadata = HashMap::from_iter(metadata.into_iter().map(|(name, text)| (name.into(), text)));
    let views =
        tensors.into_iter().map(view).collect::<Result<Vec<(String, _)>, SafeTensorError>>();
    let written =
        views.and_then(|views| safetensors::serialize_to_file(views, Some(metadata), path));
    let written = written.map_err(io::Error::other).and_then(|()| apply_umask(path));
    written.map_err(Error::io(format!("write {}", path.display())))
}

/// safetensors leaves a file to its owner alone, so that a serving process could not read it.
fn apply_umask(path: &Path) -> io::Result<()> {
    let mut builder = tempfile::Builder::new();
    let usual =
        builder.permissions(Permissions::from_mode(0o666)).tempfile_in(path.with_file_name("."))?;
    fs::set_permissions(path, usual.as_file().metadata()?.permissions())
}

fn plain(key: &Key) -> String {
    if let Key::Name(name) = key { name.to_string() } else { key.to_string() }
}
