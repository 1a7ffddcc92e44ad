//! The store's verbs. `_store.py` documents them, and turns single keys and arrays into lists.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use gradmill::engine::{Engine, Op};
use gradmill::{Compression, Error, InitOptions, KVStore, KeyList, Loop, NDArray, Nodes, Pending};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::arguments::{self, List, Object, config, key_object, parse, read, type_name};
use crate::arrays::{Borrowed, Operands, WriteBacks, copies};
use crate::calls::{InvalidError, blocking};
use crate::handle::{Dropped, Handle, deliver};
use crate::key_lists::KeyLists;
use crate::loops::{PyIteration, state_saver, to_py_iteration};
use crate::optimizer::{Optimizer, schedule};
use crate::options::{KeyOptions, RowOptions, TransferOptions};
use crate::{exit, hooks};

/// Describes a key: its name as a plain string or integer, its shape, NumPy's name for its type,
/// and whether it is a table.
type Description<'py> = (Object<'py>, Vec<usize>, &'static str, bool);

#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Store {
    /// The store, or `None` once it is closed.
    open: Mutex<Option<Arc<KVStore>>>,
    pub(crate) dropped: Dropped,
    key_lists: KeyLists,
    #[pyo3(get)]
    rank: u32,
    /// The numbers of workers and of servers, as they were last read.
    sizes: Mutex<(u32, u32)>,
    #[pyo3(get)]
    max_workers: u32,
    #[pyo3(get)]
    waits_for_replacements: bool,
    #[pyo3(get)]
    store_type: String,
    #[pyo3(get)]
    default_mode: String,
}

impl Store {
    pub(crate) fn wrap(kv: Arc<KVStore>) -> Self {
        Self {
            rank: kv.rank(),
            sizes: Mutex::new((kv.num_workers(), kv.num_servers())),
            max_workers: kv.max_workers(),
            waits_for_replacements: kv.waits_for_replacements(),
            store_type: kv.store_type().into(),
            default_mode: kv.default_mode().to_string(),
            open: Mutex::new(Some(kv)),
            dropped: Dropped::default(),
            key_lists: KeyLists::default(),
        }
    }

    /// Returns the store, unless it is closed or this process is a forked child.
    fn usable(&self) -> Option<Arc<KVStore>> {
        if exit::is_forked() { None } else { self.open.lock().clone() }
    }

    fn sizes(&self) -> (u32, u32) {
        let kv = self.usable();
        let mut sizes = self.sizes.lock();
        if let Some(kv) = kv {
            *sizes = (kv.num_workers(), kv.num_servers());
        }
        *sizes
    }

    /// Runs a verb without the GIL, unless the store is closed.
    pub(crate) fn call<T: Send>(
        &self,
        py: Python<'_>,
        verb: impl FnOnce(&KVStore) -> gradmill::Result<T> + Send,
    ) -> PyResult<T> {
        exit::claim_process()?;
        let kv = self.open.lock().clone();
        blocking(py, move || verb(&*kv.ok_or(Error::Closed)?))
    }

    pub(crate) fn look_up(&self, py: Python<'_>, keys: &[Object<'_>]) -> PyResult<Arc<KeyList>> {
        self.key_lists.get(keys, |keys| self.call(py, |kv| kv.look_up(keys)))
    }

    /// Starts a push of `values`, a pull into `outs`, or both, and passes the pending call to
    /// `then` without the GIL.
    fn transfer<T: Send>(
        &self,
        py: Python<'_>,
        keys: &[Object<'_>],
        (values, outs): (Option<&[Object<'_>]>, Option<&[Object<'_>]>),
        (options, will_wait): (TransferOptions, bool),
        then: impl FnOnce(Pending) -> gradmill::Result<T> + Send,
    ) -> PyResult<(PyResult<T>, WriteBacks)> {
        let list = self.look_up(py, keys)?;
        if list.is_distinct()
            && [values, outs].iter().flatten().all(|arrays| arrays.len() == keys.len())
        {
            let Borrowed { values, outs, write_backs } =
                Borrowed::new(py, list.keys(), values, outs)?;
            let start =
                |kv: &KVStore| options.on(kv).exchange_borrowed(&list, values, outs, will_wait);
            return Ok((self.call(py, |kv| start(kv).and_then(then)), write_backs));
        }
        // Several values of one key are summed on the engine.
        let pushes = values.is_some();
        let pulls = outs.is_some();
        let values = values.unwrap_or_default();
        let Operands { values, outs, write_backs } = match outs {
            Some(outs) => Operands::borrow(list.keys(), values, outs)?,
            None => Operands { values: copies(list.keys(), values)?, ..Operands::default() },
        };
        let start = |kv: &KVStore| {
            let values = Vec::from_iter(&values);
            let outs = Vec::from_iter(&outs);
            options.on(kv).exchange_arrays(
                &list,
                pushes.then_some(&values),
                pulls.then_some(&outs),
                will_wait,
            )
        };
        Ok((self.call(py, |kv| start(kv).and_then(then)), write_backs))
    }

    /// Closes the store by running `end`, unless it is closed already. If `end` is interrupted, the
    /// store stays open, and may be closed again.
    fn end(
        &self,
        py: Python<'_>,
        end: impl FnOnce(&KVStore) -> gradmill::Result<()> + Send,
    ) -> PyResult<()> {
        let Some(kv) = self.usable() else {
            return Ok(());
        };
        blocking(py, move || {
            let result = end(&kv);
            if !matches!(result, Err(Error::Interrupted)) {
                exit::unregister(&kv);
                *self.open.lock() = None;
            }
            result
        })
    }
}

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, store_type: &str, settings: HashMap<String, String>) -> PyResult<Self> {
        exit::claim_process()?;
        let config = config(settings);
        let kv = Arc::new(blocking(py, || KVStore::create_with(store_type, &config))?);
        if !kv.is_embedded() {
            exit::register(&kv);
        }
        Ok(Self::wrap(kv))
    }

    fn init(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        values: List<'_>,
        options: KeyOptions<'_>,
    ) -> PyResult<()> {
        let keys = arguments::keys(&keys)?;
        let options = options.read()?;
        let Operands { values, .. } = Operands::borrow(&keys, &values, &[])?;
        self.call(py, |kv| kv.init_with(keys, &values, options))
    }

    fn init_for_save(&self, py: Python<'_>, keys: List<'_>, values: List<'_>) -> PyResult<()> {
        let keys = arguments::keys(&keys)?;
        let Operands { values, .. } = Operands::borrow(&keys, &values, &[])?;
        self.call(py, |kv| kv.init_with(keys, &values, InitOptions::new().for_save()))
    }

    fn init_table(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        rows: RowOptions<'_>,
        options: KeyOptions<'_>,
    ) -> PyResult<()> {
        let keys = arguments::keys(&keys)?;
        let options = rows.read()?.with(options.read()?);
        self.call(py, |kv| kv.init_table(keys, options))
    }

    fn pull_rows(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        ids: List<'_>,
        outs: List<'_>,
        options: (Object<'_>, Object<'_>),
        missing: Object<'_>,
    ) -> PyResult<Handle> {
        let keys = arguments::keys(&keys)?;
        let options = TransferOptions::read(options)?;
        let ids = arguments::ids(&keys, &ids)?;
        let missing = arguments::parse("missing", &missing)?;
        let Operands { outs, write_backs, .. } = Operands::borrow(&keys, &[], &outs)?;
        let pending = self.call(py, |kv| {
            options.on(kv).missing(missing).pull_rows_async(keys, &ids[..], &outs)
        })?;
        Ok(Handle::new(pending, write_backs, &self.dropped))
    }

    fn push_rows(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        ids: List<'_>,
        values: List<'_>,
        options: (Object<'_>, Object<'_>),
    ) -> PyResult<()> {
        let keys = arguments::keys(&keys)?;
        let options = TransferOptions::read(options)?;
        let ids = arguments::ids(&keys, &ids)?;
        let Operands { values, .. } = Operands::borrow(&keys, &values, &[])?;
        self.call(py, |kv| {
            options.on(kv).push_rows(keys, &ids[..], &values)?;
            // Wait until the push has sorted the rows into a copy of its own. It then no longer
            // needs the caller's arrays.
            let returned = Op::new("return").writes(values.iter().map(NDArray::var));
            Engine::global().acquire(returned).map(|completion| completion.finish(Ok(())))
        })
    }

    fn set_rows(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        ids: List<'_>,
        rows: List<'_>,
    ) -> PyResult<()> {
        let keys = arguments::keys(&keys)?;
        let ids = arguments::ids(&keys, &ids)?;
        let Operands { values, .. } = Operands::borrow(&keys, &rows, &[])?;
        self.call(py, |kv| kv.set_rows(keys, &ids[..], &values))
    }

    fn set_optimizer(
        &self,
        py: Python<'_>,
        optimizer: Option<PyRef<'_, Optimizer>>,
        keys: Option<List<'_>>,
    ) -> PyResult<()> {
        let keys = arguments::optional_keys(keys)?;
        match (keys, optimizer.map(|optimizer| optimizer.0.clone())) {
            (Some(keys), optimizer) => self.call(py, |kv| kv.set_optimizer_for(keys, optimizer)),
            (None, Some(optimizer)) => self.call(py, |kv| kv.set_optimizer(optimizer)),
            (None, None) => {
                Err(InvalidError::new_err("name the keys that are to have no optimizer"))
            }
        }
    }

    fn set_optimizer_groups(
        &self,
        py: Python<'_>,
        groups: Vec<(List<'_>, PyRef<'_, Optimizer>)>,
    ) -> PyResult<()> {
        let groups = groups
            .iter()
            .map(|(keys, optimizer)| Ok((arguments::keys(keys)?, optimizer.0.clone())));
        let groups = groups.collect::<PyResult<Vec<_>>>()?;
        self.call(py, |kv| kv.set_optimizer_groups(groups))
    }

    fn set_learning_rate(
        &self,
        py: Python<'_>,
        lr: Object<'_>,
        keys: Option<List<'_>>,
    ) -> PyResult<()> {
        let lr = schedule("lr", &lr)?;
        match arguments::optional_keys(keys)? {
            Some(keys) => self.call(py, |kv| kv.set_learning_rate_for(keys, lr)),
            None => self.call(py, |kv| kv.set_learning_rate(lr)),
        }
    }

    fn set_compression(
        &self,
        py: Python<'_>,
        codecs: (Object<'_>, Object<'_>, Object<'_>),
        keys: Option<List<'_>>,
    ) -> PyResult<()> {
        let (push, pull, threshold) = codecs;
        let name = |what, codec| read::<Option<String>>(what, codec).map(Option::unwrap_or_default);
        let push = name("push", &push)?;
        let pull = name("pull", &pull)?;
        let threshold = read("threshold", &threshold)?;
        let keys = arguments::optional_keys(keys)?;
        self.call(py, |kv| {
            let compression = Compression::parse(&push, &pull, threshold)?;
            match keys {
                Some(keys) => kv.set_compression_for(keys, compression),
                None => kv.set_compression(compression),
            }
        })
    }

    fn transport(&self, py: Python<'_>) -> PyResult<&'static str> {
        self.call(py, |kv| Ok(kv.transport()))
    }

    /// `update` is a weak reference to the function, which the Python store keeps alive.
    fn set_updater(&self, py: Python<'_>, update: Py<PyAny>) -> PyResult<()> {
        self.call(py, |kv| kv.set_updater(hooks::updater(move |py| update.call0(py))))
    }

    fn push(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        values: List<'_>,
        options: (Object<'_>, Object<'_>),
    ) -> PyResult<()> {
        let options = (TransferOptions::read(options)?, false);
        self.transfer(py, &keys, (Some(&values), None), options, |_unattended| Ok(()))?.0
    }

    fn abstain(&self, py: Python<'_>, keys: List<'_>) -> PyResult<()> {
        let keys = arguments::keys(&keys)?;
        self.call(py, |kv| kv.abstain(keys))
    }

    /// Pulls, after pushing `values` if there are any.
    fn exchange(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        values: Option<List<'_>>,
        outs: List<'_>,
        options: (Object<'_>, Object<'_>),
    ) -> PyResult<()> {
        let arrays = (values.as_deref(), Some(&outs[..]));
        let options = (TransferOptions::read(options)?, true);
        let (delivery, write_backs) = self.transfer(py, &keys, arrays, options, Pending::wait)?;
        deliver(py, delivery, &write_backs, &self.dropped)
    }

    /// Like `exchange`, but as a collective: see `Transfer::collective`. With no values, it only
    /// pulls.
    fn exchange_collective(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        values: List<'_>,
        outs: List<'_>,
        weight: f64,
    ) -> PyResult<()> {
        let arrays = (Some(&values[..]).filter(|values| !values.is_empty()), Some(&outs[..]));
        let (delivery, write_backs) = self.transfer(
            py,
            &keys,
            arrays,
            (TransferOptions::collective(weight), true),
            Pending::wait,
        )?;
        deliver(py, delivery, &write_backs, &self.dropped)
    }

    fn exchange_async(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        values: Option<List<'_>>,
        outs: List<'_>,
        options: (Object<'_>, Object<'_>),
    ) -> PyResult<Handle> {
        let arrays = (values.as_deref(), Some(&outs[..]));
        let options = (TransferOptions::read(options)?, false);
        let (pending, write_backs) = self.transfer(py, &keys, arrays, options, Ok)?;
        Ok(Handle::new(pending?, write_backs, &self.dropped))
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        keys: List<'_>,
        values: List<'_>,
        outs: List<'_>,
    ) -> PyResult<()> {
        let keys = arguments::keys(&keys)?;
        let Operands { values, outs, write_backs } = Operands::borrow(&keys, &values, &outs)?;
        self.call(py, |kv| kv.broadcast(keys, &values, &outs))?;
        write_backs.run(py)
    }

    fn allreduce(
        &self,
        py: Python<'_>,
        value: Object<'_>,
        out: Object<'_>,
        reduce: Object<'_>,
    ) -> PyResult<()> {
        let reduce = parse("reduce", &reduce)?;
        let Operands { values, outs, write_backs } = Operands::borrow(&[], &[value], &[out])?;
        self.call(py, |kv| {
            outs[0].copy_from(&kv.allreduce(&values[0], reduce)?).and_then(|()| outs[0].wait())
        })?;
        write_backs.run(py)
    }

    fn flush(&self, py: Python<'_>, keys: Option<List<'_>>) -> PyResult<()> {
        let keys = arguments::optional_keys(keys)?;
        let delivery = self.call(py, |kv| match keys {
            Some(keys) => kv.flush(keys),
            None => kv.flush_all(),
        });
        deliver(py, delivery, &WriteBacks::default(), &self.dropped)
    }

    fn take_dropped<'py>(&self, py: Python<'py>) -> PyResult<List<'py>> {
        let dropped = std::mem::take(&mut *self.dropped.lock());
        dropped.iter().map(|key| key_object(py, key)).collect()
    }

    /// Describes each key. Raises unless all the keys are initialised.
    fn describe<'py>(&self, py: Python<'py>, keys: List<'py>) -> PyResult<Vec<Description<'py>>> {
        let keys = arguments::keys(&keys)?;
        let specs: Vec<_> = self.call(py, |kv| keys.iter().map(|key| kv.spec(key)).collect())?;
        let describe = |spec: Arc<gradmill::KeySpec>| {
            let shape = spec.layout.shape().into();
            let dtype = type_name(spec.layout.dtype());
            Ok((key_object(py, &spec.key)?, shape, dtype, spec.is_table()))
        };
        specs.into_iter().map(describe).collect()
    }

    fn keys<'py>(&self, py: Python<'py>) -> PyResult<List<'py>> {
        self.call(py, |kv| kv.keys())?.iter().map(|key| key_object(py, key)).collect()
    }

    fn has_optimizer(&self, py: Python<'_>, key: Object<'_>) -> PyResult<bool> {
        let keys = arguments::keys(&[key])?;
        self.call(py, |kv| kv.has_optimizer(&keys[0]))
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |kv| kv.barrier())
    }

    fn resume_round(&self, py: Python<'_>, keys: List<'_>) -> PyResult<u64> {
        let keys = arguments::keys(&keys)?;
        self.call(py, |kv| kv.resume_round(keys))
    }

    fn is_replacement(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |kv| Ok(kv.is_replacement()))
    }

    fn is_behind_job(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |kv| Ok(kv.is_behind_job()))
    }

    fn survives_worker_loss(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |kv| Ok(kv.survives_worker_loss()))
    }

    fn has_links(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |kv| Ok(kv.has_links()))
    }

    fn begin_step<'py>(
        &self,
        py: Python<'py>,
        this: (u64, Option<u32>, bool),
        save: Py<PyAny>,
    ) -> PyResult<PyIteration<'py>> {
        let (total, parts, is_new) = this;
        let mut save = state_saver(save);
        let loop_args = Loop { total, parts, is_new };
        let iteration = self.call(py, |kv| kv.begin_step(loop_args, &mut save))?;
        Ok(to_py_iteration(py, iteration))
    }

    fn end_loop(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |kv| {
            kv.end_loop();
            Ok(())
        })
    }

    fn share(&self, py: Python<'_>, word: u64) -> PyResult<Vec<(u32, u64)>> {
        self.call(py, |kv| kv.share(word))
    }

    fn set_call_site(&self, site: u64) {
        if let Some(kv) = &*self.open.lock() {
            kv.set_call_site(site);
        }
    }

    /// Once the store is closed, this and `num_servers` keep the values that were last read.
    #[getter]
    fn num_workers(&self) -> u32 {
        self.sizes().0
    }

    #[getter]
    fn num_servers(&self) -> u32 {
        self.sizes().1
    }

    fn end_step(&self, py: Python<'_>, number: u64, scale: Object<'_>) -> PyResult<()> {
        let scale = read("scale", &scale)?;
        self.call(py, |kv| kv.end_step(number, scale))
    }

    fn open_step(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.call(py, |kv| Ok(kv.open_step()))
    }

    fn discard_step(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |kv| {
            kv.discard_step();
            Ok(())
        })
    }

    fn log(&self, py: Python<'_>, message: &str) -> PyResult<()> {
        self.call(py, |kv| {
            kv.log(message);
            Ok(())
        })
    }

    fn is_open(&self) -> bool {
        !exit::is_forked() && self.open.lock().as_ref().is_some_and(|kv| !kv.is_closed())
    }

    fn linger(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |kv| kv.linger())
    }

    fn send_command(
        &self,
        py: Python<'_>,
        id: Object<'_>,
        body: Object<'_>,
    ) -> PyResult<Vec<Vec<u8>>> {
        let id = read("id", &id)?;
        let body = read::<PyBackedBytes>("body", &body)?;
        self.call(py, |kv| kv.send_command(id, &body)?.into_iter().collect())
    }

    fn num_dead_nodes(
        &self,
        py: Python<'_>,
        nodes: Object<'_>,
        timeout: Object<'_>,
    ) -> PyResult<usize> {
        let nodes: Nodes = parse("nodes", &nodes)?;
        let timeout = Duration::try_from_secs_f64(read("timeout", &timeout)?);
        let timeout =
            timeout.map_err(|error| InvalidError::new_err(format!("timeout: {error}")))?;
        self.call(py, |kv| kv.num_dead_nodes(nodes, timeout))
    }

    fn set_barrier_before_exit(&self, py: Python<'_>, wait: bool) -> PyResult<()> {
        self.call(py, |kv| {
            kv.set_barrier_before_exit(wait);
            Ok(())
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py, |kv| kv.leave())
    }

    fn abort(&self, py: Python<'_>, reason: String) -> PyResult<()> {
        self.end(py, |kv| {
            kv.fail_job(reason);
            Ok(())
        })
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        match self.open.get_mut().take() {
            // The store's threads do not exist in a forked child, so dropping it would wait for
            // them for ever.
            Some(kv) if exit::is_forked() => std::mem::forget(kv),
            // Leave on another thread, because the store's updater may be waiting for the GIL,
            // which this thread holds.
            Some(kv) if kv.is_embedded() || kv.is_reader() => {
                drop(std::thread::Builder::new().spawn(move || kv.leave()))
            }
            // A member of a job stays in it until the process exits.
            _ => {}
        }
    }
}
