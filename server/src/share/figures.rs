//! A share's part in its server's figures.

use std::collections::BTreeMap;

use gradmill_common::metrics::Figures;
use gradmill_common::protocol::data::KeyId;

use super::Share;
use super::duty::Duty;

impl Share {
    /// `tables` has the bytes of each table that the server serves.
    pub(crate) fn add_figures(&self, figures: &mut Figures, tables: &mut BTreeMap<KeyId, u64>) {
        figures.rounds.merge(&self.around.meter.rounds);
        for (id, slice) in &self.slices {
            figures.stored_bytes += slice.stored_bytes();
            if slice.spec.table.is_some() && self.duty == Duty::Serving {
                *tables.entry(id.key).or_default() += slice.stored_bytes();
            }
        }
    }
}
