//! Shared memory beside a stream between two processes of one host.
//!
//! A large message is encoded into a slot, and the stream carries only the slot's number. The
//! receiver's `bytes` fields point into the slot, which is free again when the last is dropped. A
//! message that finds no free slot takes the stream, so nothing ever waits for one.
//!
//! The worker makes the file, and the server opens it through `/proc`. Each end also names an arena there,
//! which the other opens in the same way: the worker's has the gradients of its steps, and the server's has
//! the weights. Payloads that lie in an arena are not copied at all.

mod lender;
mod mapping;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use gradmill_common::storage::arena::{Arena, FILE_NAME, sealed_file};
use gradmill_common::storage::{PastCache, SMALLEST_SHARED_BYTES, Storage};
use gradmill_proto::cluster as pb;
use parking_lot::Mutex;
use prost::Message;
use tonic::Status;

use self::lender::Lender;
use self::mapping::{End, FILE_BYTES, Mapping, REQUEST_SLOTS, SECRET_AT, SLOTS, Signal};

/// What a worker tells a server of its file.
pub type Offer = pb::SharedMemory;

/// The lowest free slot is always taken. If so many are in use, the receiver is behind, and what is
/// written now will have left the cache before it is read.
const CACHED_SLOTS: usize = 1;

/// A message that can stand in for one in a slot.
pub trait Stowable: Message + Default {
    /// The slots of its direction.
    const SLOTS: std::ops::Range<usize>;

    /// Its field that names a slot.
    fn stowed(&mut self) -> &mut Option<pb::Stowed>;

    /// The payloads that may be lent, each with the field that then says where it is.
    fn payloads(&mut self) -> impl Iterator<Item = (&mut Bytes, &mut Option<pb::Lent>)>;
}

impl Stowable for pb::Requests {
    const SLOTS: std::ops::Range<usize> = 0..REQUEST_SLOTS;

    fn stowed(&mut self) -> &mut Option<pb::Stowed> {
        &mut self.stowed
    }

    fn payloads(&mut self) -> impl Iterator<Item = (&mut Bytes, &mut Option<pb::Lent>)> {
        self.requests.iter_mut().filter_map(|request| match &mut request.kind {
            Some(pb::request::Kind::Step(pb::StepRequest {
                kind: Some(pb::step_request::Kind::Contribute(contribution)),
                ..
            })) => Some((&mut contribution.payload, &mut contribution.lent)),
            Some(pb::request::Kind::Segment(segment)) => {
                Some((&mut segment.payload, &mut segment.lent))
            }
            _ => None,
        })
    }
}

impl Stowable for pb::Replies {
    const SLOTS: std::ops::Range<usize> = REQUEST_SLOTS..SLOTS;

    fn stowed(&mut self) -> &mut Option<pb::Stowed> {
        &mut self.stowed
    }

    fn payloads(&mut self) -> impl Iterator<Item = (&mut Bytes, &mut Option<pb::Lent>)> {
        self.replies.iter_mut().filter_map(|reply| match &mut reply.kind {
            Some(pb::reply::Kind::Bucket(pb::BucketReply { value: Some(value), lent, .. })) => {
                Some((value, lent))
            }
            Some(pb::reply::Kind::Segment(segment)) => {
                Some((&mut segment.result, &mut segment.lent))
            }
            _ => None,
        })
    }
}

/// One stream's shared memory, once both ends have it.
#[derive(Debug, Clone, Default)]
pub struct SharedMemory(Arc<OnceLock<Shared>>);

#[derive(Debug)]
struct Shared {
    mapping: Arc<Mapping>,
    /// If this end has an arena.
    lender: Option<Mutex<Lender>>,
}

impl Shared {
    /// Maps the other end's arena, if it has named one.
    fn new(mapping: Mapping, file: &File, own: Option<Arc<Arena>>) -> Self {
        let mut words = [0_u64; 3];
        let mut map_arena = || {
            file.read_exact_at(
                bytemuck::cast_slice_mut(&mut words),
                mapping.end.other().arena_at(),
            )?;
            let [pid, descriptor, inode] = words;
            let arena = open(pid, descriptor, false)?;
            if arena.metadata()?.ino() == inode {
                mapping.map_arena(&arena)
            } else {
                Err(foreign())
            }
        };
        if let Err(error) = map_arena() {
            tracing::debug!("the peer's payloads will be copied: {error}");
        }
        let mapping = Arc::new(mapping);
        let lender =
            own.map(|arena| Mutex::new(Lender::new(mapping.clone(), arena, words[0] as u32)));
        Self { mapping, lender }
    }
}

/// Says in `file` which process this end is, and where its arena is.
fn name_arena(file: &File, end: End, arena: Option<&Arc<Arena>>) -> io::Result<()> {
    let mut words = [std::process::id().into(), u64::MAX, 0];
    if let Some(arena) = arena {
        (words[1], words[2]) = (arena.file().as_raw_fd() as u64, arena.file().metadata()?.ino());
    }
    file.write_all_at(bytemuck::cast_slice(&words), end.arena_at())
}

/// The worker's file, until the server has answered. Dropping it closes the descriptor.
#[derive(Debug)]
pub struct Offered {
    mapping: Mapping,
    file: File,
    arena: Option<Arc<Arena>>,
}

impl Offered {
    /// Makes a file, and what tells a server of it. The stream will lend the blocks of `payloads`, if those
    /// can be shared.
    pub fn new(payloads: Option<&Storage>) -> io::Result<(Self, Offer)> {
        let (file, secret) = (sealed_file(FILE_BYTES)?, rand::random::<[u8; 16]>());
        let arena = payloads.and_then(Storage::share).cloned();
        file.write_all_at(&secret, SECRET_AT)?;
        name_arena(&file, End::Worker, arena.as_ref())?;
        let (pid, descriptor) = (std::process::id(), file.as_raw_fd() as u32);
        let offer = Offer { pid, descriptor, secret: secret.to_vec().into() };
        Ok((Self { mapping: Mapping::new(&file, End::Worker)?, file, arena }, offer))
    }

    /// At the server's first answer: gives `memory` the file if it was accepted, or else frees it.
    pub fn settle(self, memory: &SharedMemory) {
        if self.mapping.is_raised(Signal::Accepted) {
            memory.0.get_or_init(|| Shared::new(self.mapping, &self.file, self.arena));
        }
    }
}

fn foreign() -> io::Error {
    io::Error::other("it is another file")
}

/// Opens a [`sealed_file`] of another process of this user.
fn open(pid: u64, descriptor: u64, is_writable: bool) -> io::Result<File> {
    let path = format!("/proc/{pid}/fd/{descriptor}");
    // On another host the numbers may mean anything, and merely opening a device has effects.
    if std::fs::read_link(&path)?.as_os_str() != &*format!("/memfd:{FILE_NAME} (deleted)") {
        return Err(foreign());
    }
    let file = File::options().read(true).write(is_writable).open(path)?;
    if file.metadata()?.uid() == rustix::process::geteuid().as_raw() {
        Ok(file)
    } else {
        Err(foreign())
    }
}

impl SharedMemory {
    /// The server's side. It fails unless the worker is on this host, and in sight. The result can lend the
    /// blocks of `values`, if those can be shared.
    pub fn accept(
        Offer { pid, descriptor, secret }: &Offer,
        values: Option<&Storage>,
    ) -> io::Result<Self> {
        let (file, mut found) = (open((*pid).into(), (*descriptor).into(), true)?, [0; 16]);
        file.read_exact_at(&mut found, SECRET_AT)?;
        if found != secret[..] {
            return Err(foreign());
        }
        let (mapping, arena) = (Mapping::new(&file, End::Server)?, values.and_then(Storage::share));
        if !mapping.raise(Signal::Accepted) {
            return Err(io::Error::other("another stream has it"));
        }
        name_arena(&file, End::Server, arena)?;
        Ok(Self(Arc::new(Shared::new(mapping, &file, arena.cloned()).into())))
    }

    /// Whether both ends have it.
    pub fn is_shared(&self) -> bool {
        self.0.get().is_some()
    }

    /// What to send for `message`.
    pub fn stow<M: Stowable>(&self, mut message: M) -> M {
        let Some(Shared { mapping, lender }) = self.0.get() else { return message };
        if let Some(lender) = lender {
            lender.lock().lend(&mut message);
        }
        let length = message.encoded_len();
        let encode = |slot: usize, mut room: &mut [u8]| match slot - M::SLOTS.start < CACHED_SLOTS {
            true => message.encode_raw(&mut room),
            false => message.encode_raw(&mut PastCache(room)),
        };
        let slot =
            (length >= SMALLEST_SHARED_BYTES).then(|| mapping.fill(M::SLOTS, length, encode));
        let Some(slot) = slot.flatten() else { return message };
        let mut stand_in = M::default();
        *stand_in.stowed() = Some(pb::Stowed { slot: slot as u32, length: length as u32 });
        stand_in
    }

    /// Undoes [`stow`](Self::stow).
    pub fn fetch<M: Stowable>(&self, mut message: M) -> Result<M, Status> {
        let mapping = self.0.get().map(|shared| &shared.mapping);
        let missing = || Status::invalid_argument("the stream has no such shared memory");
        if let Some(pb::Stowed { slot, length }) = *message.stowed() {
            let mapping = mapping.filter(|_| M::SLOTS.contains(&(slot as usize)));
            let loan =
                mapping.and_then(|mapping| mapping.borrow_slot(slot as usize, length as usize));
            message = M::decode(Bytes::from_owner(loan.ok_or_else(missing)?))
                .map_err(|error| Status::invalid_argument(error.to_string()))?;
        }
        for (payload, lent) in message.payloads() {
            if let Some(pb::Lent { offset, length, flag }) = lent.take() {
                let loan = mapping.and_then(|mapping| {
                    mapping.borrow_value(flag as usize, offset as usize, length as usize)
                });
                *payload = Bytes::from_owner(loan.ok_or_else(missing)?);
            }
        }
        Ok(message)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::mapping::{REPLY_SLOTS, SLOT_BYTES};
    use super::*;

    fn large(filler: u8) -> pb::Replies {
        reply(vec![filler; SMALLEST_SHARED_BYTES].into())
    }

    fn reply(value: Bytes) -> pb::Replies {
        let value = Some(value);
        let kind = Some(pb::reply::Kind::Bucket(pb::BucketReply { value, ..Default::default() }));
        pb::Replies { replies: vec![pb::Reply { kind }], ..Default::default() }
    }

    #[test]
    fn a_slot_is_reused_only_once_it_is_dropped_and_the_stream_takes_the_overflow() {
        let (worker, (offered, offer)) = (SharedMemory::default(), Offered::new(None).unwrap());
        assert_eq!(worker.stow(large(0)), large(0));
        let server = SharedMemory::accept(&offer, None).unwrap();
        offered.settle(&worker);
        let sent = Vec::from_iter((0..=REPLY_SLOTS as u8).map(|n| server.stow(large(n))));
        assert_eq!(sent.iter().position(|message| message.stowed.is_none()), Some(REPLY_SLOTS));
        let mut received =
            Vec::from_iter(sent.iter().map(|each| worker.fetch(each.clone()).unwrap()));
        received[3] = large(3);
        assert_eq!(server.stow(large(99)).stowed, sent[3].stowed);
        assert!(received.into_iter().eq((0..=REPLY_SLOTS as u8).map(large)));
    }

    #[test]
    fn a_lent_value_returns_to_its_pool_only_once_the_worker_is_done_with_it() {
        let (worker, (offered, offer)) = (SharedMemory::default(), Offered::new(None).unwrap());
        let values = Storage::new(gradmill_common::device::Context::Cpu);
        let server = SharedMemory::accept(&offer, Some(&values)).unwrap();
        offered.settle(&worker);
        let block = values.copy_of(&vec![7; SMALLEST_SHARED_BYTES][..]).unwrap();
        let message = server.stow(reply(Arc::new(block).lend().unwrap()));
        assert!(message.stowed.is_none() && message.encoded_len() < 100);

        let message = worker.fetch(message).unwrap();
        server.stow(pb::Replies::default());
        assert_eq!((&message, values.stats().pooled_bytes), (&large(7), 0));
        drop(message);
        server.stow(pb::Replies::default());
        assert_eq!(values.stats().used_bytes, 0);
    }

    #[test]
    fn only_the_offered_file_is_accepted_and_only_its_slots_are_read() {
        let (worker, (offered, offer)) = (SharedMemory::default(), Offered::new(None).unwrap());
        let path = format!("/proc/{}/fd/{}", offer.pid, offer.descriptor);
        assert_eq!(std::fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
        let other = File::open(std::env::current_exe().unwrap()).unwrap();
        for wrong in [
            Offer { secret: vec![0; 16].into(), ..offer.clone() },
            Offer { descriptor: other.as_raw_fd() as u32, ..offer.clone() },
            Offer { pid: u32::MAX, ..offer.clone() },
        ] {
            assert!(SharedMemory::accept(&wrong, None).is_err());
        }
        assert!(
            SharedMemory::accept(&offer, None).is_ok()
                && SharedMemory::accept(&offer, None).is_err()
        );
        offered.settle(&worker);
        assert!(worker.is_shared());
        for (slot, length) in [(0, 1), (SLOTS, 1), (REQUEST_SLOTS, SLOT_BYTES + 1)] {
            let stowed = Some(pb::Stowed { slot: slot as u32, length: length as u32 });
            assert!(worker.fetch(pb::Replies { stowed, ..Default::default() }).is_err());
        }
    }
}
