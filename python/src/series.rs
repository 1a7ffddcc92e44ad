//! A series of steps, for `gradmill.torch`. `gradmill::Series` documents the methods.
//!
//! The arrays are plain NumPy arrays. Their type is ignored, so that they can also stand for bf16,
//! which NumPy lacks.

use std::sync::Arc;

use gradmill::storage::ForeignArrays;
use gradmill::{Ending, KVStore, KeyList, Loop, Mode, StepWrite, Totals, Wish};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::{List, Object, key_object, parse};
use crate::arrays::{WriteBacks, untyped};
use crate::calls::{InvalidError, exception};
use crate::handle::Handle;
use crate::loops::{PyIteration, state_saver, to_py_iteration};
use crate::store::Store;

const WISHES: [(&str, Wish); 5] = [
    ("idle", Wish::Idle),
    ("discard", Wish::Discard),
    ("skip", Wish::Skip),
    ("commit", Wish::Commit),
    ("interim", Wish::Interim),
];

#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Series {
    store: Py<Store>,
    pub(crate) series: Arc<gradmill::Series>,
}

/// Mirrors `Ending` in `_replica.py`.
#[derive(FromPyObject)]
struct PyEnding<'py> {
    wish: String,
    keys: Vec<(List<'py>, f64)>,
    clip_norm: Option<f64>,
    drained: List<'py>,
    pulled: List<'py>,
    outputs: List<'py>,
    wants_checksums: bool,
    keeps_sums: bool,
    mark: u64,
    defers: bool,
    digest: u64,
    next_number: Option<u64>,
}

/// The fields of `Ended` in `_replica.py`, in their order.
type Ended =
    (Option<&'static str>, Option<u32>, bool, bool, Vec<bool>, bool, Vec<u64>, Option<PyErr>);

impl Series {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        verb: impl FnOnce(&gradmill::Series, &KVStore) -> gradmill::Result<T> + Send,
    ) -> PyResult<T> {
        self.store.get().call(py, |kv| verb(&self.series, kv))
    }

    fn list(&self, py: Python<'_>, keys: &[Object<'_>]) -> PyResult<Arc<KeyList>> {
        self.store.get().look_up(py, keys)
    }

    /// Looks up the keys, and borrows one array for each.
    fn paired(
        &self,
        py: Python<'_>,
        keys: &[Object<'_>],
        arrays: &[Object<'_>],
        role: Role,
    ) -> PyResult<(Arc<KeyList>, ForeignArrays)> {
        let list = self.list(py, keys)?;
        if arrays.len() != keys.len() || !list.is_distinct() {
            return Err(InvalidError::new_err("each key needs one array"));
        }
        let layouts = list
            .specs()
            .iter()
            .map(|spec| &spec.layout)
            .filter(|_| matches!(role, Role::Values | Role::Outputs));
        let arrays =
            untyped(py, arrays, matches!(role, Role::Outputs | Role::WideOutputs), layouts)?;
        Ok((list, arrays))
    }
}

/// What the arrays of a call are for. Wide arrays hold the key's wide type, and their size is
/// checked where they are used.
#[derive(Clone, Copy)]
enum Role {
    Values,
    Outputs,
    WideValues,
    WideOutputs,
}

#[pymethods]
impl Series {
    #[new]
    fn new(
        py: Python<'_>,
        store: Py<Store>,
        name: &str,
        mode: Object<'_>,
        grace: Option<f64>,
    ) -> PyResult<Self> {
        let mode: Mode = parse("mode", &mode)?;
        let mode = grace.map_or(Ok(mode), |seconds| mode.with_grace(seconds)).map_err(exception)?;
        Ok(Self { series: store.get().call(py, |kv| kv.series(name, mode))?, store })
    }

    /// Returns the series of the store's own `steps`.
    #[staticmethod]
    fn of_steps(py: Python<'_>, store: Py<Store>) -> PyResult<Self> {
        Ok(Self { series: store.get().call(py, |kv| kv.series_of_steps())?, store })
    }

    fn begin_iteration<'py>(
        &self,
        py: Python<'py>,
        this: (u64, Option<u32>, bool),
        save: Py<PyAny>,
    ) -> PyResult<PyIteration<'py>> {
        let (total, parts, is_new) = this;
        let mut save = state_saver(save);
        let loop_args = Loop { total, parts, is_new };
        let iteration =
            self.call(py, |series, kv| series.begin_iteration(kv, loop_args, &mut save))?;
        Ok(to_py_iteration(py, iteration))
    }

    fn next_part(&self, py: Python<'_>) -> PyResult<Option<u32>> {
        self.call(py, |series, kv| series.next_part(kv))
    }

    fn dealt_parts(&self, py: Python<'_>) -> Vec<u32> {
        py.detach(|| self.series.dealt_parts())
    }

    fn add_figure(&self, py: Python<'_>, name: &str, value: f64) -> PyResult<()> {
        self.call(py, |series, _| series.add_figure(name, value))
    }

    fn attach(&self, py: Python<'_>, attachment: &[u8]) {
        py.detach(|| self.series.attach(attachment.to_vec().into()));
    }

    fn totals<'py>(&self, py: Python<'py>) -> PyResult<(Totals, Bound<'py, PyBytes>)> {
        let (totals, attachment) = self.call(py, |series, _| series.totals())?;
        Ok((totals, PyBytes::new(py, &attachment)))
    }

    fn clock<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        key_object(py, self.series.clock())
    }

    fn number(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |series, kv| Ok(series.number(kv)))
    }

    fn take_number_from(&self, py: Python<'_>, keys: List<'_>, per_round: u64) -> PyResult<()> {
        let list = self.list(py, &keys)?;
        self.call(py, |series, kv| {
            series.take_number_from(kv, &list, per_round);
            Ok(())
        })
    }

    fn found_mark(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |series, _| Ok(series.found_mark()))
    }

    fn others_have_stepped(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |series, kv| series.others_have_stepped(kv))
    }

    fn runs(&self, py: Python<'_>, keys: List<'_>) -> PyResult<Vec<Vec<usize>>> {
        let list = self.list(py, &keys)?;
        self.call(py, |_, kv| Ok(kv.runs_in_step(&list)))
    }

    fn push(&self, py: Python<'_>, keys: List<'_>, values: List<'_>, weight: f64) -> PyResult<()> {
        let (list, values) = self.paired(py, &keys, &values, Role::Values)?;
        self.call(py, |_, kv| {
            let transfer = kv.transfer().weight(weight).in_series(&self.series);
            transfer.exchange_borrowed(&list, Some(values), None, false).map(drop)
        })
    }

    fn write_sums(&self, py: Python<'_>, keys: List<'_>, values: List<'_>) -> PyResult<()> {
        let (list, values) = self.paired(py, &keys, &values, Role::Values)?;
        self.call(py, |series, kv| series.write(kv, &list, values, StepWrite::Sum))
    }

    fn write_weights(&self, py: Python<'_>, keys: List<'_>, values: List<'_>) -> PyResult<()> {
        let (list, values) = self.paired(py, &keys, &values, Role::Values)?;
        self.call(py, |series, kv| series.write(kv, &list, values, StepWrite::Weights))
    }

    fn write_as_lowest_rank(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        values: List<'_>,
    ) -> PyResult<()> {
        let (list, values) = self.paired(py, &keys, &values, Role::Values)?;
        self.call(py, |series, kv| series.write(kv, &list, values, StepWrite::LowestRankWeights))
    }

    fn write_state(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        tensors: List<'_>,
        steps: Vec<Option<u64>>,
    ) -> PyResult<()> {
        let (list, tensors) = self.paired(py, &keys, &tensors, Role::WideValues)?;
        if steps.len() != keys.len() {
            return Err(InvalidError::new_err("each key needs one count of steps"));
        }
        self.call(py, |series, kv| series.write_state(kv, &list, &tensors, &steps))
    }

    fn seal(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |series, kv| {
            series.seal(kv);
            Ok(())
        })
    }

    fn retract(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |series, kv| {
            series.retract(kv);
            Ok(())
        })
    }

    fn preview(&self, py: Python<'_>, keys: List<'_>, outs: List<'_>) -> PyResult<Handle> {
        let (list, outs) = self.paired(py, &keys, &outs, Role::Outputs)?;
        let pending = self.call(py, |series, kv| series.preview(kv, &list, outs))?;
        Ok(Handle::new(pending, WriteBacks::default(), &self.store.get().dropped))
    }

    #[pyo3(signature = (keys, outs, is_collective = false))]
    fn pull(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        outs: List<'_>,
        is_collective: bool,
    ) -> PyResult<()> {
        let (list, outs) = self.paired(py, &keys, &outs, Role::Outputs)?;
        self.call(py, |_, kv| {
            let transfer = if is_collective { kv.transfer().collective() } else { kv.transfer() };
            transfer.exchange_borrowed(&list, None, Some(outs), true)?.wait().map(drop)
        })
    }

    fn read_own(&self, py: Python<'_>, keys: List<'_>, outs: List<'_>) -> PyResult<()> {
        let (list, mut outs) = self.paired(py, &keys, &outs, Role::Outputs)?;
        self.call(py, |series, _| series.read_own(&list, &mut outs))
    }

    fn read_touched(&self, py: Python<'_>, keys: List<'_>) -> PyResult<Vec<bool>> {
        let list = self.list(py, &keys)?;
        self.call(py, |series, kv| series.read_touched(kv, &list))
    }

    fn read_sums(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        outs: List<'_>,
        is_current: bool,
    ) -> PyResult<()> {
        let (list, mut outs) = self.paired(py, &keys, &outs, Role::WideOutputs)?;
        self.call(py, |series, kv| series.read_sums(kv, &list, is_current, &mut outs))
    }

    fn read_squared_norms(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        is_current: bool,
    ) -> PyResult<Vec<f64>> {
        let list = self.list(py, &keys)?;
        self.call(py, |series, kv| series.read_squared_norms(kv, &list, is_current))
    }

    fn read_table_norms(&self, py: Python<'_>, keys: List<'_>) -> PyResult<Vec<f64>> {
        let list = self.list(py, &keys)?;
        self.call(py, |series, kv| series.read_table_norms(kv, &list))
    }

    fn read_state(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        outs: List<'_>,
    ) -> PyResult<Vec<(u64, usize)>> {
        let (list, mut outs) = self.paired(py, &keys, &outs, Role::WideOutputs)?;
        self.call(py, |series, kv| series.read_state(kv, &list, &mut outs))
    }

    fn start_ending(&self, py: Python<'_>, ending: PyEnding<'_>) -> PyResult<()> {
        let PyEnding { wants_checksums, keeps_sums, mark, defers, digest, next_number, .. } =
            ending;
        let wish = WISHES
            .iter()
            .find(|(name, _)| *name == ending.wish)
            .map_or(Wish::Idle, |(_, wish)| *wish);
        let keys = ending
            .keys
            .iter()
            .map(|(keys, scale)| Ok((self.list(py, keys)?, *scale)))
            .collect::<PyResult<_>>()?;
        let drained =
            (!ending.drained.is_empty()).then(|| self.list(py, &ending.drained)).transpose()?;
        let outputs = Some(self.paired(py, &ending.pulled, &ending.outputs, Role::Outputs)?);
        let ending = Ending {
            wish,
            keys,
            clip_norm: ending.clip_norm,
            drained,
            outputs,
            wants_checksums,
            defers,
            next_number,
            keeps_sums,
            mark,
            digest,
        };
        self.call(py, |series, kv| series.start_ending(kv, ending))
    }

    /// Waits for the end of the step. The result says which of the `asked` keys had a gradient. If
    /// a quorum has gone on without this worker, the `asked` keys are recorded as dropped.
    fn finish_ending(&self, py: Python<'_>, asked: List<'_>) -> PyResult<Ended> {
        let asked = self.list(py, &asked)?;
        let dropped = &self.store.get().dropped;
        self.call(py, |series, kv| {
            let gradmill::Ended { decision, previews_hold, checksums, refusal } =
                series.finish_ending(kv)?;
            let Some(decision) = decision else {
                if matches!(series.mode(), Mode::Quorum { .. }) {
                    dropped.lock().extend(asked.keys().iter().cloned());
                }
                let touched = vec![true; asked.keys().len()];
                return Ok((None, None, true, false, touched, false, checksums, None));
            };
            let wish = WISHES
                .iter()
                .find(|(_, wish)| Some(*wish) == decision.wish())
                .map(|(name, _)| *name);
            let leader = decision.leader.map(|leader| leader.rank);
            let touched = kv.among(&asked, &decision.touched);
            Ok((
                wish,
                leader,
                decision.is_unanimous,
                !decision.absent.is_empty(),
                touched,
                previews_hold,
                checksums,
                refusal.map(exception),
            ))
        })
    }
}
