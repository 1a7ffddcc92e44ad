//! The arrays of a push or pull, checked against their keys.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::Context;
use gradmill_common::dtype::Layout;
use gradmill_common::ndarray::NDArray;
use gradmill_common::storage::ForeignArrays;
use gradmill_common::{Result, invalid};

use super::arguments::{check_layout, pair};
use super::catalog::{Catalog, KeyList};
use super::{InlineVec, gradient};

/// The values or the outputs of a call, as the caller has given them.
pub(super) enum UncheckedOperands<'a> {
    Arrays(&'a [&'a NDArray]),
    /// One array for each key. No key may be repeated.
    Borrowed(ForeignArrays),
}

/// Values or outputs that have been checked. They are looked up by their key's place, which is its
/// index among the members of a [`KeyList`].
pub(super) enum Operands {
    Arrays(Vec<InlineVec<NDArray>>),
    Borrowed(ForeignArrays, Arc<KeyList>),
}

impl UncheckedOperands<'_> {
    /// Checks each array against the layout of its key.
    pub(super) fn check(self, catalog: &Catalog, list: &Arc<KeyList>) -> Result<Operands> {
        let check = |place: usize, got: &Layout| {
            let spec = &catalog.at(list.members[place].index).spec;
            if spec.is_table() {
                invalid!("key {} is a table; use pull_rows, push_rows and set_rows", spec.key);
            }
            check_layout(&spec.key, &spec.layout, got)
        };
        match self {
            Self::Arrays(arrays) => {
                let mut by_place = vec![InlineVec::new(); list.members.len()];
                for ((_, array), &place) in
                    pair(&list.keys, arrays)?.zip(list.places.iter().cycle())
                {
                    check(place, array.layout())?;
                    by_place[place].push(array.clone());
                }
                Ok(Operands::Arrays(by_place))
            }
            Self::Borrowed(arrays) => {
                if !list.is_distinct() || arrays.layouts().len() != list.keys.len() {
                    invalid!("borrowed arrays need a key of their own each");
                }
                for (&place, layout) in list.places.iter().zip(arrays.layouts()) {
                    check(place, layout)?;
                }
                Ok(Operands::Borrowed(arrays, list.clone()))
            }
        }
    }
}

impl Operands {
    /// Returns the arrays that the engine tracks, which excludes borrowed ones.
    pub(super) fn arrays(&self) -> impl Iterator<Item = &NDArray> {
        let arrays = if let Self::Arrays(arrays) = self { &arrays[..] } else { &[] };
        arrays.iter().flatten()
    }
}

/// The values of a call, once they are ready to be read.
pub(super) enum Gradients {
    Arrays { values: Vec<InlineVec<NDArray>>, sums_on_device: bool },
    Borrowed(Arc<ForeignArrays>, Arc<KeyList>),
}

impl Gradients {
    pub(super) fn new(values: Operands, sums_on_device: bool) -> Self {
        match values {
            Operands::Arrays(values) => Self::Arrays { values, sums_on_device },
            Operands::Borrowed(arrays, list) => Self::Borrowed(Arc::new(arrays), list),
        }
    }

    /// Calls `read` with the gradient of the key at `place`.
    pub(super) fn read<T>(&self, place: usize, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        Ok(match self {
            Self::Arrays { values, sums_on_device } => {
                read(&gradient::to_bytes(&values[place], *sums_on_device)?)
            }
            Self::Borrowed(arrays, list) => read(arrays.bytes(list.members[place].position)),
        })
    }

    /// Returns the gradients of the keys at `places`, concatenated. The gradient of a single key is
    /// not copied.
    pub(super) fn of_run(&self, places: Range<usize>) -> Result<Bytes> {
        match self {
            Self::Arrays { values, sums_on_device } => {
                let mut gradients = values[places]
                    .iter()
                    .map(|values| gradient::to_bytes(values, *sums_on_device))
                    .collect::<Result<InlineVec<_>>>()?;
                if gradients.len() == 1 {
                    Ok(gradients.remove(0))
                } else {
                    concatenate(gradients.iter().map(|bytes| &bytes[..]))
                }
            }
            Self::Borrowed(arrays, list) => match &list.members[places] {
                [only] => Ok(arrays.lend(only.position)),
                members => concatenate(members.iter().map(|member| arrays.bytes(member.position))),
            },
        }
    }
}

fn concatenate<'a>(parts: impl Iterator<Item = &'a [u8]> + Clone) -> Result<Bytes> {
    let mut block = Context::Cpu.storage()?.alloc(parts.clone().map(<[u8]>::len).sum())?;
    let mut rest = block.bytes_mut()?;
    for part in parts {
        let (target, after) = rest.split_at_mut(part.len());
        target.copy_from_slice(part);
        rest = after;
    }
    Arc::new(block).lend()
}
