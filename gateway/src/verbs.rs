//! Turns each request into a call on the store. Any of these calls may block, so they run through
//! `Gateway::call`. `tables` and `steps` add more methods to `Verbs`.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use gradmill_common::blocking::block_on;
use gradmill_common::codec::Compression;
use gradmill_common::key::Key;
use gradmill_common::ndarray::NDArray;
use gradmill_common::node::Nodes;
use gradmill_common::{Error, Result};
use gradmill_proto::v1 as pb;
use gradmill_proto::v1::send_command_response::{Reply, reply};
use gradmill_worker::{Busy, Save, Selection, Transfer, Worker};
use parking_lot::Mutex;

use crate::Store;
use crate::convert::*;
use crate::last_calls::LastCalls;
use crate::limits::ReplyLimit;
use crate::rounds::{Ending, Push, Rounds};

pub(crate) type Answer<T> = Result<T, Refusal>;

/// One store or snapshot, with what the gateway remembers in order to recognise repeated calls.
pub(crate) struct Verbs {
    store: Store,
    store_type: String,
    rounds: Rounds,
    pub(crate) last_calls: Mutex<LastCalls>,
    /// Keeps the store from counting as deadlocked, as the client may make another call at any
    /// time.
    _expects_calls: Busy,
}

/// A snapshot with the store that it was taken from. An open checkpoint lives in that store's
/// memory, so the store must outlive the snapshot.
struct Snapshot {
    worker: Worker,
    _source: Store,
}

impl Deref for Snapshot {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl Verbs {
    pub(crate) fn new(store: Store, store_type: String) -> Self {
        Self {
            _expects_calls: store.expect_calls(),
            store,
            store_type,
            rounds: Rounds::default(),
            last_calls: Mutex::default(),
        }
    }

    /// Returns verbs that read the version which the store has now.
    pub(crate) fn snapshot(&self) -> Result<Self> {
        let snapshot = Snapshot { worker: self.store.snapshot()?, _source: self.store.clone() };
        Ok(Self::new(Arc::new(snapshot), self.store_type.clone()))
    }

    pub(crate) fn worker(&self) -> &Worker {
        &self.store
    }

    pub(crate) fn info(&self) -> Option<pb::Info> {
        Some(pb::Info {
            version: env!("CARGO_PKG_VERSION").into(),
            rank: if self.store.is_reader() { 0 } else { self.store.rank() },
            read_only: self.store.is_reader(),
            num_workers: self.store.num_workers(),
            num_servers: self.store.num_servers(),
            store_type: if self.store.is_reader() {
                String::new()
            } else {
                self.store_type.clone()
            },
        })
    }

    pub(crate) fn list_keys(&self, _: pb::ListKeysRequest) -> Answer<pb::ListKeysResponse> {
        let describe = |key| self.store.spec(key).map(|spec| encode_spec(&spec));
        Ok(pb::ListKeysResponse {
            keys: self.store.keys()?.into_iter().map(describe).collect::<Result<_>>()?,
        })
    }

    pub(crate) fn init(&self, request: pb::InitRequest) -> Answer<pb::InitResponse> {
        let (keys, values) = decode_tensors(&request.tensors)?;
        self.store.init_with(keys, &values, decode_options(request.options)?)?;
        Ok(pb::InitResponse {})
    }

    pub(crate) fn push(&self, request: pb::PushRequest) -> Answer<pb::PushResponse> {
        let (keys, values) = decode_tensors(&request.tensors)?;
        let transfer =
            with_priorities(self.transfer(request.priority, request.weight), &request.priorities);
        self.push_once(&keys, &request.tensors, request.round, || transfer.push(&keys, &values))?;
        Ok(pb::PushResponse {})
    }

    pub(crate) fn abstain(&self, request: pb::AbstainRequest) -> Answer<pb::AbstainResponse> {
        let keys = decode_keys(&request.keys)?;
        self.push_once(&keys, &[], request.round, || self.store.abstain(&keys))?;
        Ok(pb::AbstainResponse {})
    }

    pub(crate) fn pull(
        &self,
        request: pb::PullRequest,
        mut limit: ReplyLimit,
    ) -> Answer<pb::PullResponse> {
        let keys = decode_keys(&request.keys)?;
        let outs = self.outs(&keys)?;
        let mut distinct = BTreeMap::new();
        for (key, out) in keys.iter().zip(&outs) {
            let is_repeat = distinct.insert(key, out).is_some();
            limit.add_key(out.layout(), request.as_values, is_repeat)?;
        }
        let (distinct_keys, distinct_outs): (Vec<_>, Vec<_>) = distinct.into_iter().unzip();
        let dropped =
            self.transfer(request.priority, None).pull(distinct_keys, distinct_outs)?.dropped;
        let encode = |(key, out)| encode_tensor(Some(key), out, request.as_values);
        let tensors = request.keys.into_iter().zip(&outs).map(encode).collect::<Result<_>>()?;
        Ok(pb::PullResponse { tensors, dropped: encode_keys(dropped) })
    }

    pub(crate) fn push_pull(&self, request: pb::PushPullRequest) -> Answer<pb::PushPullResponse> {
        let (keys, values) = decode_tensors(&request.tensors)?;
        let outs = self.outs(&keys)?;
        let transfer = self.transfer(request.priority, request.weight);
        let transfer = with_priorities(transfer, &request.priorities);
        let start = || transfer.start_pushpull(&keys, &values, &outs);
        let delivery = match self.rounds.push(&keys, &request.tensors, request.round, start)? {
            Push::New(pending, ending) => {
                let result = pending.wait();
                let _set_only_here = ending.set(result.clone().map(drop));
                result?
            }
            Push::Repeat(endings) => {
                endings.iter().try_for_each(|ending| block_on(ending.wait()).clone())?;
                transfer.pull(&keys, &outs)?
            }
        };
        let tensors = encode_like(request.tensors, &outs)?;
        Ok(pb::PushPullResponse { tensors, dropped: encode_keys(delivery.dropped) })
    }

    /// Returns the endings of the calls that this request may be a repeat of. This does not block.
    pub(crate) fn first_calls(&self, request: &pb::PushPullRequest) -> Vec<Ending> {
        let ending = |tensor: &pb::Tensor| {
            self.rounds.ending(&decode_key(tensor.key.as_ref()).ok()?, request.round?)
        };
        request.tensors.iter().filter_map(ending).collect()
    }

    pub(crate) fn broadcast(&self, request: pb::BroadcastRequest) -> Answer<pb::BroadcastResponse> {
        let (keys, values) = decode_tensors(&request.tensors)?;
        self.store.broadcast(keys, &values, &values)?;
        Ok(pb::BroadcastResponse { tensors: encode_like(request.tensors, &values)? })
    }

    pub(crate) fn all_reduce(
        &self,
        request: pb::AllReduceRequest,
    ) -> Answer<pb::AllReduceResponse> {
        let tensor = request.tensor.ok_or_else(|| missing("tensor"))?;
        let total =
            self.store.allreduce(&decode_array(&tensor)?, decode_reduce(&request.reduce)?)?;
        Ok(pb::AllReduceResponse { tensor: encode_like(vec![tensor], &[total])?.pop() })
    }

    pub(crate) fn flush(&self, request: pb::FlushRequest) -> Answer<pb::FlushResponse> {
        let keys = decode_keys(&request.keys)?;
        let delivery =
            if keys.is_empty() { self.store.flush_all() } else { self.store.flush(keys) }?;
        Ok(pb::FlushResponse { dropped: encode_keys(delivery.dropped) })
    }

    pub(crate) fn set_optimizer(
        &self,
        request: pb::SetOptimizerRequest,
    ) -> Answer<pb::SetOptimizerResponse> {
        let keys = decode_keys(&request.keys)?;
        let optimizer = request.optimizer.map(decode_optimizer).transpose()?;
        if keys.is_empty() {
            self.store.set_optimizer(optimizer.ok_or_else(|| missing("optimizer"))?)?;
        } else {
            self.store.set_optimizer_for(keys, optimizer)?;
        }
        Ok(pb::SetOptimizerResponse {})
    }

    pub(crate) fn set_learning_rate(
        &self,
        request: pb::SetLearningRateRequest,
    ) -> Answer<pb::SetLearningRateResponse> {
        let keys = decode_keys(&request.keys)?;
        let lr = request.lr.ok_or_else(|| missing("lr"))?;
        if keys.is_empty() {
            self.store.set_learning_rate(lr)?;
        } else {
            self.store.set_learning_rate_for(keys, lr)?;
        }
        Ok(pb::SetLearningRateResponse {})
    }

    pub(crate) fn set_compression(
        &self,
        request: pb::SetCompressionRequest,
    ) -> Answer<pb::SetCompressionResponse> {
        let keys = decode_keys(&request.keys)?;
        let compression = Compression::parse(&request.push, &request.pull, request.threshold)?;
        if keys.is_empty() {
            self.store.set_compression(compression)?;
        } else {
            self.store.set_compression_for(keys, compression)?;
        }
        Ok(pb::SetCompressionResponse {})
    }

    pub(crate) fn barrier(&self, _: pb::BarrierRequest) -> Answer<pb::BarrierResponse> {
        self.store.barrier()?;
        Ok(pb::BarrierResponse {})
    }

    pub(crate) fn resume_round(
        &self,
        request: pb::ResumeRoundRequest,
    ) -> Answer<pb::ResumeRoundResponse> {
        let keys = decode_keys(&request.keys)?;
        let round = self.store.resume_round(&keys)?;
        self.rounds.start_at(keys, round);
        Ok(pb::ResumeRoundResponse { round })
    }

    pub(crate) fn save(&self, request: pb::SaveRequest) -> Answer<pb::SaveResponse> {
        let pb::SaveRequest { name, extra, delta: is_delta, in_background: is_async } = request;
        self.store.save_with(&name, Save { extra, is_delta, is_async, ..Save::default() })?;
        Ok(pb::SaveResponse {})
    }

    pub(crate) fn await_save(&self, _: pb::AwaitSaveRequest) -> Answer<pb::AwaitSaveResponse> {
        self.store.latest_save().map_or(Ok(()), |saving| saving.wait())?;
        Ok(pb::AwaitSaveResponse {})
    }

    pub(crate) fn load(&self, request: pb::LoadRequest) -> Answer<pb::LoadResponse> {
        let keys = Some(decode_keys(&request.keys)?).filter(|keys| !keys.is_empty());
        let is_strict = request.strict.unwrap_or(true);
        let selection = Selection { keys, is_strict, optional: Vec::new() };
        Ok(pb::LoadResponse { extra: self.store.load_and_warn(&request.name, selection)?.into() })
    }

    pub(crate) fn send_command(
        &self,
        request: pb::SendCommandRequest,
    ) -> Answer<pb::SendCommandResponse> {
        let encode = |result: Result<Vec<u8>>| Reply {
            result: Some(match result {
                Ok(body) => reply::Result::Body(body.into()),
                Err(error) => reply::Result::Error(error.to_string()),
            }),
        };
        let replies = self.store.send_command(request.id, &request.body)?;
        Ok(pb::SendCommandResponse { replies: replies.into_iter().map(encode).collect() })
    }

    pub(crate) fn count_dead_nodes(
        &self,
        request: pb::CountDeadNodesRequest,
    ) -> Answer<pb::CountDeadNodesResponse> {
        let nodes = if request.nodes.is_empty() { Nodes::All } else { request.nodes.parse()? };
        let timeout = Duration::try_from_secs_f64(request.timeout_seconds.unwrap_or(60.0));
        let timeout =
            timeout.map_err(|error| Error::Invalid(format!("timeout_seconds: {error}")))?;
        Ok(pb::CountDeadNodesResponse { count: self.store.num_dead_nodes(nodes, timeout)? as u32 })
    }

    /// Starts a push that its caller does not wait for, unless it is a repeat. Such a push counts
    /// as ended once it has started.
    pub(crate) fn push_once(
        &self,
        keys: &[Key],
        tensors: &[pb::Tensor],
        round: Option<u64>,
        push: impl FnOnce() -> Result<()>,
    ) -> Answer<()> {
        // Report an unknown key before any complaint about its round.
        keys.iter().try_for_each(|key| self.store.layout(key).map(drop))?;
        if let Push::New((), ending) = self.rounds.push(keys, tensors, round, push)? {
            let _set_only_here = ending.set(Ok(()));
        }
        Ok(())
    }

    pub(crate) fn transfer(&self, priority: i32, weight: Option<f64>) -> Transfer<'_> {
        self.store.transfer().priority(priority).weight(weight.unwrap_or(1.0))
    }

    /// Returns an output array for each key. Repeats of a key share one array.
    fn outs(&self, keys: &[Key]) -> Result<Vec<NDArray>> {
        let mut outs = std::collections::HashMap::new();
        let out = |key| {
            let layout = self.store.layout(key)?;
            Ok(outs.entry(key).or_insert(NDArray::empty(layout.shape(), layout.dtype())?).clone())
        };
        keys.iter().map(out).collect()
    }
}

fn missing(field: &str) -> Error {
    Error::Invalid(format!("the request has no {field}"))
}

fn with_priorities<'a>(transfer: Transfer<'a>, priorities: &'a [i32]) -> Transfer<'a> {
    if priorities.is_empty() { transfer } else { transfer.priorities(priorities) }
}
