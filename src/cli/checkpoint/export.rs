//! Exports a checkpoint to safetensors files that can be read without gradmill. The files hold only
//! the weights, each in its key's own type.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gradmill_checkpoint::{
    Checkpoint, Folder, Location, MAX_READS, Name, Progress, SavedKey, SavedPart, safetensors_dtype,
};
use gradmill_common::invalid;
use gradmill_common::table::ID_BYTES;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};

use super::pretrained::{Adapter, Pretrained};
use crate::{Error, Key, KeySpec, Result};

/// A table's rows are written to a new file whenever this many bytes of them have been read.
const TABLE_FILE_BYTES: usize = 256 << 20;

/// When a PyTorch model is cast to a wider type, its weights move to keys with this prefix, and the
/// earlier keys get only rounded copies. `_keys.py` has the same constant.
const CAST_PREFIX: &str = "#cast/";

#[derive(clap::Args)]
pub(in crate::cli) struct Options {
    /// The name of the checkpoint, or "latest"
    name: String,
    /// The file for the dense keys. Each table goes beside it, into files whose names end in
    /// ".table-N-SHARD.safetensors"
    #[arg(value_name = "FILE")]
    output: PathBuf,
    /// Export only these keys, separated by commas. The default is every key with no # in its name
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    keys: Option<Vec<String>>,
    /// Export only the keys that start with this prefix, and remove it from their names
    #[arg(long, default_value = "", hide_default_value = true)]
    prefix: String,
    /// Make FILE a folder that from_pretrained can load, with this config.json of Transformers or
    /// adapter_config.json of PEFT
    #[arg(long, value_name = "JSON")]
    config: Option<PathBuf>,
    #[arg(skip)]
    adapter: Option<Adapter>,
}

/// The data of one key that has been read but not yet written.
struct KeyExport {
    /// For a table, its number among the exported tables, which goes into the names of its files.
    table_number: usize,
    /// How many files of this table have been written.
    files: usize,
    ids: Vec<u8>,
    /// The weights, by slice. A table keeps all its rows under slice 0.
    weights: BTreeMap<usize, Vec<u8>>,
    /// For each slice or partition, whether it was found whole, and not only as a delta.
    is_found: Vec<bool>,
}

/// Exports a checkpoint, and returns a report with one line for each file of weights.
pub(super) async fn run(mut options: Options, location: Location) -> Result<String> {
    let pretrained = options.config.as_deref().map(Pretrained::read).transpose()?;
    options.adapter = pretrained.as_ref().and_then(Pretrained::adapter);
    let name = Name::try_from(options.name.clone())?;
    let export = |checkpoint| export(checkpoint, &options, pretrained.as_ref());
    Folder::open(&location)?.read_newest(&name, MAX_READS, export).await
}

async fn export(
    checkpoint: Checkpoint,
    options: &Options,
    pretrained: Option<&Pretrained>,
) -> Result<String> {
    let specs = select_keys(&checkpoint, options)?;
    let weights_in_folder =
        pretrained.map(|pretrained| pretrained.create(&options.output)).transpose()?;
    let output = weights_in_folder.as_ref().unwrap_or(&options.output);
    let mut lines = Vec::new();
    let mut table_numbers = 0..;
    let mut start = |spec: &KeySpec| KeyExport {
        table_number: if spec.is_table() { table_numbers.next().unwrap_or(0) } else { 0 },
        files: 0,
        ids: Vec::new(),
        weights: BTreeMap::new(),
        is_found: vec![false; spec.slices()],
    };
    let mut exports = BTreeMap::from_iter(specs.iter().map(|(key, spec)| (key, start(spec))));

    let take_part = |part: SavedPart, _: &str| {
        let spec = &specs[&part.key];
        let Some(export) = exports.get_mut(&part.key) else { return Ok(()) };
        export.add(&part, spec)?;
        if spec.is_table() && export.ids.len() / ID_BYTES * spec.layout.bytes() >= TABLE_FILE_BYTES
        {
            lines.push(export.write_table_file(spec, output, &checkpoint)?);
        }
        Ok(())
    };
    let progress = Progress::new(format!("exporting {}", checkpoint.name));
    checkpoint.read_parts(None, &progress, |key, _| specs.get(key), take_part).await?;

    let mut dense = Vec::new();
    let mut files_by_table = Vec::new();
    for (spec, mut export) in specs.values().zip(exports.into_values()) {
        if let Some(slice) = export.is_found.iter().position(|is_found| !is_found) {
            return Err(checkpoint.missing_slice_error(&spec.key, slice));
        }
        if !spec.is_table() {
            dense.push((spec, Vec::from_iter(export.weights.into_values()).concat()));
            continue;
        }
        if !export.ids.is_empty() || export.files == 0 {
            lines.push(export.write_table_file(spec, output, &checkpoint)?);
        }
        files_by_table.push(export.files);
    }
    if !files_by_table.is_empty() {
        remove_other_table_files(output, &files_by_table)?;
    }
    if !dense.is_empty() {
        let tensors = dense.iter().map(|(KeySpec { key, layout, .. }, bytes)| {
            (
                options.name_of(key).unwrap_or_default(),
                safetensors_dtype(layout.dtype()),
                layout.shape().into(),
                &bytes[..],
            )
        });
        write(output, tensors, [("format", "pt".into())])?;
        let noun = if dense.len() == 1 { "key" } else { "keys" };
        lines.push(format!("{}: {} dense {noun}", output.display(), dense.len()));
    }
    Ok(lines.join("\n"))
}

/// Returns the keys that `options` selects. Fails if a requested key is missing, if two keys would
/// get the same name, or if no key is selected.
fn select_keys(checkpoint: &Checkpoint, options: &Options) -> Result<BTreeMap<Key, KeySpec>> {
    let keys = options.keys.as_deref();
    let mut by_name = BTreeMap::<_, &SavedKey>::new();
    let records = &checkpoint.manifest.contents.keys;
    let all_names = BTreeSet::from_iter(records.iter().map(|record| unquoted(&record.key)));
    for record in records {
        if all_names.contains(&format!("{CAST_PREFIX}{}", unquoted(&record.key))) {
            continue;
        }
        let Some(name) = options.name_of(&record.key) else { continue };
        let is_wanted = keys.map_or(!name.contains('#'), |keys| keys.contains(&name));
        if is_wanted && let Some(other) = by_name.insert(name, record) {
            invalid!(
                "keys {} and {} would have one name; leave them out with --keys",
                other.key,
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
    /// Returns the name under which `key` is exported, or `None` if the prefix or the adapter
    /// excludes it.
    fn name_of(&self, key: &Key) -> Option<String> {
        let name = unquoted(key);
        let name = name.trim_start_matches(CAST_PREFIX).strip_prefix(&self.prefix)?;
        // DDP adds this prefix to the parameter names of the model that it wraps.
        let name = name.strip_prefix("module.").filter(|_| self.config.is_some()).unwrap_or(name);
        self.adapter.map_or_else(|| Some(name.into()), |adapter| adapter.name_of(name))
    }
}

impl KeyExport {
    fn add(&mut self, part: &SavedPart, spec: &KeySpec) -> Result<()> {
        let rounded = part.weights(spec.layout.dtype())?;
        let slice = if spec.is_table() { 0 } else { part.slice };
        self.weights.entry(slice).or_default().extend(&rounded[..]);
        self.ids.extend(&part.ids[..]);
        self.is_found[part.slice] |= part.delta.is_none();
        Ok(())
    }

    /// Writes the rows that have been read since the table's last file to its next file, and
    /// returns a line for the report.
    fn write_table_file(
        &mut self,
        spec: &KeySpec,
        output: &Path,
        source: &Checkpoint,
    ) -> Result<String> {
        let ids = std::mem::take(&mut self.ids);
        let rows = self.weights.remove(&0).unwrap_or_default();
        let count = ids.len() / ID_BYTES;
        let KeySpec { key, layout, table, .. } = spec;
        let path = table_file(output, self.table_number, self.files);
        self.files += 1;
        let tensors = [
            ("ids".into(), Dtype::U64, vec![count], &ids[..]),
            (
                "rows".into(),
                safetensors_dtype(layout.dtype()),
                vec![count, layout.elements()],
                &rows,
            ),
        ];
        let init = serde_json::json!(table).to_string();
        let source = format!("{} {}", source.name, source.id());
        write(&path, tensors, [("key", unquoted(key)), ("init", init), ("checkpoint", source)])?;
        Ok(format!("{}: {count} rows of table {key}", path.display()))
    }
}

/// Returns the path of one of a table's files.
fn table_file(output: &Path, table_number: usize, index: usize) -> PathBuf {
    let has_usual_extension =
        output.extension().is_some_and(|extension| extension == "safetensors");
    let mut path = if has_usual_extension { output.with_extension("") } else { output.into() };
    path.add_extension(format!("table-{table_number}-{index}.safetensors"));
    path
}

/// Removes the table files of an earlier export to the same place that this export has not
/// overwritten. A reader would otherwise take their rows for current ones.
fn remove_other_table_files(output: &Path, files_by_table: &[usize]) -> Result<()> {
    for table_number in (0..).take_while(|&number| table_file(output, number, 0).exists()) {
        let written = files_by_table.get(table_number).copied().unwrap_or(0);
        let paths = (written..).map(|index| table_file(output, table_number, index));
        for path in paths.take_while(|path| path.exists()) {
            fs::remove_file(&path).map_err(Error::io(format!("remove {}", path.display())))?;
        }
    }
    Ok(())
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

/// Gives a file the permissions that the umask allows. The `safetensors` crate creates files that
/// only their owner can read, which would lock out a serving process that runs as another user.
fn apply_umask(path: &Path) -> io::Result<()> {
    // A new file in the same folder shows which permissions the umask leaves.
    let mut builder = tempfile::Builder::new();
    let probe =
        builder.permissions(Permissions::from_mode(0o666)).tempfile_in(path.with_file_name("."))?;
    fs::set_permissions(path, probe.as_file().metadata()?.permissions())
}

/// Returns a key's name or number, without quotes.
fn unquoted(key: &Key) -> String {
    if let Key::Name(name) = key { name.to_string() } else { key.to_string() }
}
