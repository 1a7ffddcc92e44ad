//! Reads and writes the files of a folder, or of a prefix in S3.

use std::fmt;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::error::root_cause;
use gradmill_common::{Error, Result};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio_stream::StreamExt;

use crate::{Location, Name, damaged, manifest, s3};

/// How many files a server reads or writes at once.
pub(crate) const PARALLEL_REQUESTS: usize = 4;

/// An open [`Location`].
#[derive(Debug, Clone)]
pub struct Folder {
    pub(crate) location: Location,
    /// The store for requests that move no data.
    store: Arc<dyn ObjectStore>,
    /// The same store with a longer timeout, for reads and writes, which may take long on a slow
    /// link.
    transfers: Arc<dyn ObjectStore>,
}

impl Folder {
    /// Opens the folder, and first creates it if it is missing.
    pub fn for_writing(location: &Location) -> Result<Self> {
        if let Location::Local(path) = location {
            std::fs::create_dir_all(path).map_err(|error| cannot("create", location, error))?;
        }
        Self::open(location)
    }

    /// Opens the folder. If a local folder is missing, the error is [`Error::NoCheckpoint`].
    pub fn open(location: &Location) -> Result<Self> {
        let failed = |error| cannot("open", location, error);
        let [store, transfers]: [Arc<dyn ObjectStore>; 2] = match location {
            Location::Local(path) if path.try_exists().is_ok_and(|exists| !exists) => {
                return Err(Error::NoCheckpoint(format!("there is no checkpoint in {location}")));
            }
            Location::Local(path) => {
                let store = LocalFileSystem::new_with_prefix(path).map_err(failed)?;
                let store = Arc::new(store.with_fsync(true));
                [store.clone(), store]
            }
            Location::S3 { bucket, prefix } => {
                let client = |timeout| {
                    let bucket = s3::client(bucket, timeout).map_err(failed)?;
                    Ok::<_, Error>(Arc::new(PrefixStore::new(bucket, prefix.clone())))
                };
                [client(s3::METADATA_TIMEOUT)?, client(s3::TRANSFER_TIMEOUT)?]
            }
        };
        Ok(Self { location: location.clone(), store, transfers })
    }

    /// Whether the checkpoint `name` is a symbolic link, and so belongs to another folder.
    pub(crate) fn is_link(&self, name: &Name) -> bool {
        matches!(&self.location, Location::Local(root) if root.join(name.to_string()).is_symlink())
    }

    /// Returns the path or URL of `file` as users know it, for messages.
    pub(crate) fn full_path(&self, file: &str) -> String {
        format!("{}/{file}", self.location.to_string().trim_end_matches('/'))
    }

    /// Writes a file atomically. Once this returns, the file is on stable storage. Until then,
    /// readers see the old file or none.
    pub(crate) async fn write(&self, file: &str, bytes: Bytes) -> Result<()> {
        self.write_all(file, vec![bytes]).await
    }

    /// Like [`write`](Self::write), for a file that consists of these pieces.
    pub(crate) async fn write_all(&self, file: &str, pieces: Vec<Bytes>) -> Result<()> {
        let pieces = pieces.into_iter().filter(|piece| !piece.is_empty()).collect();
        let written = self.transfers.put(&self.path(file)?, pieces).await;
        written.map(drop).map_err(self.failed("write", file))
    }

    /// Atomically gives `file` the content of `staged`. Fails if `staged` no longer exists.
    pub(crate) async fn publish(&self, staged: &str, file: &str) -> Result<()> {
        let from = self.path(staged)?;
        let to = self.path(file)?;
        let published = match self.location {
            Location::Local(_) => self.transfers.rename(&from, &to).await,
            Location::S3 { .. } => self.transfers.copy(&from, &to).await,
        };
        published.map_err(self.failed("write", file))
    }

    /// Reads a manifest, or another file that is no larger. Returns `None` if the file is missing.
    pub(crate) async fn read(&self, file: &str) -> Result<Option<Bytes>> {
        let found = if_found(self.transfers.get(&self.path(file)?).await);
        let Some(found) = found.map_err(self.failed("read", file))? else { return Ok(None) };
        if found.meta.size > manifest::MAX_BYTES {
            let problem = format!("it has more than {} bytes", manifest::MAX_BYTES);
            return Err(damaged(&self.full_path(file), problem));
        }
        if_found(found.bytes().await).map_err(self.failed("read", file))
    }

    /// Returns the size of a file, or `None` if the file is missing.
    pub(crate) async fn size(&self, file: &str) -> Result<Option<u64>> {
        let size = self.store.head(&self.path(file)?).await.map(|meta| meta.size);
        if_found(size).map_err(self.failed("read", file))
    }

    pub(crate) async fn read_ranges(
        &self,
        file: &str,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Bytes>> {
        // The store treats an empty range as an error.
        let non_empty = Vec::from_iter(ranges.iter().filter(|range| !range.is_empty()).cloned());
        let read = self.transfers.get_ranges(&self.path(file)?, &non_empty).await;
        let mut read = read.map_err(self.failed("read", file))?.into_iter();
        let take = |range: &Range<u64>| (!range.is_empty()).then(|| read.next()).flatten();
        Ok(ranges.iter().map(take).map(Option::unwrap_or_default).collect())
    }

    pub(crate) async fn subfolders(&self, folder: &str) -> Result<Vec<String>> {
        // The store's own listing would fail on any stray file whose name it cannot represent.
        if let Location::Local(root) = &self.location {
            let entries =
                root.join(folder).read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
            let entries = entries.map_err(|error| cannot("list", self.full_path(folder), error))?;
            let folders = entries.into_iter().filter(|entry| entry.path().is_dir());
            return Ok(folders.flat_map(|entry| entry.file_name().into_string()).collect());
        }
        let listed = self.store.list_with_delimiter(Some(&self.path(folder)?)).await;
        let folders = listed.map_err(self.failed("list", folder))?.common_prefixes;
        Ok(folders.iter().filter_map(Path::filename).map(String::from).collect())
    }

    /// Returns the names of the files in `folder`. A missing folder has none.
    pub(crate) async fn files(&self, folder: &str) -> Result<Vec<String>> {
        let listed = self.store.list_with_delimiter(Some(&self.path(folder)?)).await;
        let files = listed.map_err(self.failed("list", folder))?.objects;
        Ok(files.iter().filter_map(|file| file.location.filename()).map(String::from).collect())
    }

    pub(crate) async fn remove(&self, file: &str) -> Result<()> {
        let removed = self.store.delete(&self.path(file)?).await;
        if_found(removed).map(drop).map_err(self.failed("remove", file))
    }

    /// Removes `parent/folder` with everything in it. If `parent` is named after a checkpoint and
    /// is then empty, it is removed too.
    pub(crate) async fn remove_all(&self, parent: &str, folder: &str) -> Result<()> {
        let path = format!("{parent}/{folder}");
        // A local folder is removed directly, because the store does not list the partial files
        // that a killed writer leaves behind.
        if let Location::Local(root) = &self.location {
            let removed = std::fs::remove_dir_all(root.join(&path));
            if !parent.starts_with('.') {
                let _has_other_files = std::fs::remove_dir(root.join(parent));
            }
            return match removed {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                other => other.map_err(|error| cannot("remove", self.full_path(&path), error)),
            };
        }
        let files = self.store.list(Some(&self.path(&path)?)).map(|file| Ok(file?.location));
        let removed = self.store.delete_stream(Box::pin(files)).collect::<Result<Vec<_>, _>>();
        removed.await.map(drop).map_err(self.failed("remove", &path))
    }

    /// Converts `file` to a path in the store. It refuses `..`, which a manifest might contain.
    fn path(&self, file: &str) -> Result<Path> {
        Path::parse(file).map_err(|error| cannot("use", self.full_path(file), error))
    }

    fn failed(&self, verb: &str, file: &str) -> impl FnOnce(object_store::Error) -> Error {
        move |error| cannot(verb, self.full_path(file), error)
    }
}

/// Returns the error for a failed operation on a file, as in "cannot read FILE: CAUSE".
pub(crate) fn cannot(
    verb: &str,
    file: impl fmt::Display,
    error: impl std::error::Error + 'static,
) -> Error {
    Error::Checkpoint(format!("cannot {verb} {file}: {}", root_cause(&error)))
}

fn if_found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}
