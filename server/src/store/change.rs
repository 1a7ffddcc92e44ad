//! The sum of an ordinary key's round, on its way from a primary to its backup.

use std::sync::Arc;

use gradmill_common::device::Context;
use gradmill_common::optim::Settings;
use gradmill_common::protocol::log::{Application, Payload};
use gradmill_common::storage::Block;
use gradmill_common::{Result, invalid};

use super::lazy::Touched;
use super::tensors::Total;
use super::{Change, Store};

impl Change {
    /// It takes a copy, as the update turns the sum into the new weights where it lies.
    pub(super) fn of(
        store: &Store,
        sum: &Block,
        touched: Option<&Touched>,
        optimizer: Option<(Arc<Settings>, f64)>,
    ) -> Result<Box<Self>> {
        let values = Arc::new(Context::Cpu.storage()?.copy_of(sum)?).lend()?;
        let places = touched.map(|touched| touched.encode(store)).unwrap_or_default();
        let application = Application { optimizer, is_lazy: touched.is_some() };
        Ok(Box::new(Self { application, payload: Payload { places, values } }))
    }

    /// Undoes [`of`](Self::of).
    pub(super) fn total(&self, store: &Store) -> Result<Total> {
        let (Payload { places, values }, dtype) = (&self.payload, store.dtype());
        let touched =
            self.application.is_lazy.then(|| Touched::decode(places, store)).transpose()?;
        let elements = touched.as_ref().map_or(store.elements(), Touched::elements);
        if values.len() != elements * dtype.wide().size()
            || (self.application.optimizer.is_some() && !dtype.is_float())
        {
            invalid!("{} bytes are no update of {elements} elements of {dtype}", values.len());
        }
        Ok(Total {
            block: Some(store.device.storage().copy_of(&values[..])?),
            touched,
            ..Total::default()
        })
    }
}
