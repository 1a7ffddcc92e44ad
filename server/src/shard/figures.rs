//! A shard's part in its server's figures.

use std::collections::BTreeMap;

use gradmill_proto::data::KeyId;
use gradmill_proto::figures::{Figures, TableFigures};

use super::Shard;
use super::phase::Phase;

impl Shard {
    /// Adds this shard's figures to `figures`, and those of the tables that it serves to `tables`.
    pub(crate) fn add_figures(
        &self,
        figures: &mut Figures,
        tables: &mut BTreeMap<KeyId, TableFigures>,
    ) {
        figures.rounds.merge(&self.context.meter.rounds);
        for bucket in self.buckets.iter() {
            figures.stored_bytes += bucket.stored_bytes();
            if let Some(rows) = bucket.row_counts().filter(|_| self.phase == Phase::Serving) {
                *tables.entry(bucket.id().key).or_default() +=
                    TableFigures { bytes: bucket.stored_bytes(), rows };
            }
        }
    }
}
