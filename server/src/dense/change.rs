//! Converts the sum of a dense bucket's round to and from the form in which a primary sends it to
//! its backup.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::optim::Settings;
use gradmill_common::storage::Block;
use gradmill_common::{Result, invalid};
use gradmill_proto::log::{Effect, Payload};

use super::Dense;
use super::lazy::TouchedRanges;
use super::tensors::Total;
use crate::work::Change;

impl Change {
    /// Records a round's sum and update for the backup. The sum is copied, because the update
    /// overwrites it with the new weights.
    pub(super) fn from_sum(
        store: &Dense,
        sum: &Block,
        touched: Option<&TouchedRanges>,
        optimizer: Option<(Arc<Settings>, f64)>,
        bound: f64,
    ) -> Result<Box<Self>> {
        let values = Arc::new(store.resources.host.private.copy_of(sum)?).lend()?;
        let effect = Effect { optimizer, is_lazy: touched.is_some() };
        Ok(Box::new(Self { effect, payload: payload(store, values, touched), bound }))
    }
}

/// Pairs the `values` of a sum with the byte ranges that they cover, which are empty for a whole
/// slice.
pub(super) fn payload(store: &Dense, values: Bytes, touched: Option<&TouchedRanges>) -> Payload {
    Payload { places: touched.map(|touched| touched.encode(store)).unwrap_or_default(), values }
}

impl Total {
    /// On a backup: rebuilds the sum that [`Change::from_sum`] recorded, after checking that it
    /// fits the bucket.
    pub(super) fn from_payload(
        effect: &Effect,
        Payload { places, values }: &Payload,
        store: &Dense,
    ) -> Result<Self> {
        let dtype = store.dtype();
        let touched = effect.is_lazy.then(|| TouchedRanges::decode(places, store)).transpose()?;
        let elements = touched.as_ref().map_or(store.elements(), TouchedRanges::elements);
        if values.len() != elements * dtype.wide().size()
            || (effect.optimizer.is_some() && !dtype.is_float())
        {
            invalid!("{} bytes are no update of {elements} elements of {dtype}", values.len());
        }
        Ok(Self { block: Some(store.storage().copy_of(&values[..])?), touched, ..Self::default() })
    }
}
