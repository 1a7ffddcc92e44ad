//! The sum of a dense bucket's round, on its way from a primary to its backup.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::optim::Settings;
use gradmill_common::storage::Block;
use gradmill_common::{Result, invalid};
use gradmill_proto::log::{Application, Payload};

use super::Dense;
use super::lazy::Touched;
use super::tensors::Total;
use crate::work::Change;

impl Change {
    /// It takes a copy, as the update turns the sum into the new weights where it lies.
    pub(super) fn of(
        store: &Dense,
        sum: &Block,
        touched: Option<&Touched>,
        optimizer: Option<(Arc<Settings>, f64)>,
        bound: f64,
    ) -> Result<Box<Self>> {
        let values = Arc::new(store.resources.host.private.copy_of(sum)?).lend()?;
        let application = Application { optimizer, is_lazy: touched.is_some() };
        Ok(Box::new(Self { application, payload: payload(store, values, touched), bound }))
    }
}

pub(super) fn payload(store: &Dense, values: Bytes, touched: Option<&Touched>) -> Payload {
    Payload { places: touched.map(|touched| touched.encode(store)).unwrap_or_default(), values }
}

impl Total {
    /// Undoes [`Change::of`].
    pub(super) fn of(
        application: &Application,
        Payload { places, values }: &Payload,
        store: &Dense,
    ) -> Result<Self> {
        let dtype = store.dtype();
        let touched = application.is_lazy.then(|| Touched::decode(places, store)).transpose()?;
        let elements = touched.as_ref().map_or(store.elements(), Touched::elements);
        if values.len() != elements * dtype.wide().size()
            || (application.optimizer.is_some() && !dtype.is_float())
        {
            invalid!("{} bytes are no update of {elements} elements of {dtype}", values.len());
        }
        Ok(Self { block: Some(store.storage().copy_of(&values[..])?), touched, ..Self::default() })
    }
}
