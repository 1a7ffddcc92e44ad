//! Shared memory that carries the large messages of a stream between two processes on one host.
//!
//! A large message is *stowed*: it is encoded into a slot of a shared file, and the stream carries
//! only a stand-in with the slot's index. The receiver's `bytes` fields point into the slot, which
//! becomes free when the last of them is dropped. A message that finds no free slot travels on the
//! stream itself, so nothing ever waits for a slot.
//!
//! The worker creates the file, and the server opens it through `/proc`. Each end also records in
//! the file where its arena is, and the other end opens that in the same way. The worker's arena
//! holds the gradients of its steps, and the server's holds the weights. Payloads that lie in an
//! arena are *lent*, and are not copied at all.

mod lender;
mod mapping;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use gradmill_common::storage::arena::{Arena, FILE_NAME, sealed_file};
use gradmill_common::storage::{NonTemporal, SMALLEST_SHARED_BYTES, Storage};
use gradmill_proto::cluster as pb;
use parking_lot::Mutex;
use prost::Message;
use tonic::Status;

use self::lender::Lender;
use self::mapping::{End, FILE_BYTES, Mapping, REQUEST_SLOTS, SECRET_OFFSET, SLOTS, Signal};

/// What a worker sends a server so that the server can open the worker's shared file.
pub type Offer = pb::SharedMemory;

/// How many of a direction's first slots are written through the CPU's cache.
///
/// A sender always takes the lowest free slot. If it gets a later slot than these, the receiver is
/// behind, and the bytes would leave the cache before they are read, so they bypass it.
const CACHED_SLOTS: usize = 1;

/// A message that can be stowed in a slot, leaving a stand-in of the same type for the stream.
pub trait Stowable: Message + Default {
    /// The slots that are reserved for messages in this direction.
    const SLOTS: std::ops::Range<usize>;

    /// Returns the field in which a stand-in names its slot.
    fn stowed(&mut self) -> &mut Option<pb::Stowed>;

    /// Returns the payloads that may be lent, each with the field that says where it lies once it
    /// has been lent.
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

/// A handle to one stream's shared memory. It is empty, and passes messages through unchanged,
/// until both ends have mapped the file. Clones refer to the same memory.
#[derive(Debug, Clone, Default)]
pub struct SharedMemory(Arc<OnceLock<Shared>>);

#[derive(Debug)]
struct Shared {
    mapping: Arc<Mapping>,
    /// `None` if this end has no arena to lend from.
    lender: Option<Mutex<Lender>>,
}

impl Shared {
    /// Maps the other end's arena, if `file` says where to find one, and prepares to lend from
    /// `own_arena`.
    fn new(mapping: Mapping, file: &File, own_arena: Option<Arc<Arena>>) -> Self {
        let mut locator = [0_u64; 3];
        let mut map_arena = || {
            file.read_exact_at(
                bytemuck::cast_slice_mut(&mut locator),
                mapping.end.other().arena_locator_offset(),
            )?;
            let [pid, descriptor, inode] = locator;
            let arena = open_peer_file(pid, descriptor, false)?;
            if arena.metadata()?.ino() == inode {
                mapping.map_arena(&arena)
            } else {
                Err(wrong_file())
            }
        };
        if let Err(error) = map_arena() {
            tracing::debug!("the peer's payloads will be copied: {error}");
        }
        let mapping = Arc::new(mapping);
        let [peer_pid, ..] = locator;
        let lender =
            own_arena.map(|arena| Mutex::new(Lender::new(mapping.clone(), arena, peer_pid as u32)));
        Self { mapping, lender }
    }
}

/// Writes to `file` this end's process id, and the descriptor and inode of its arena. Without an
/// arena it writes a descriptor that cannot be opened.
fn write_arena_locator(file: &File, end: End, arena: Option<&Arc<Arena>>) -> io::Result<()> {
    let (descriptor, inode) = match arena {
        Some(arena) => (arena.file().as_raw_fd() as u64, arena.file().metadata()?.ino()),
        None => (u64::MAX, 0),
    };
    let locator = [u64::from(std::process::id()), descriptor, inode];
    file.write_all_at(bytemuck::cast_slice(&locator), end.arena_locator_offset())
}

/// A shared file that the worker has offered, and keeps open until the server answers. Dropping it
/// closes the descriptor.
#[derive(Debug)]
pub struct Offered {
    mapping: Mapping,
    file: File,
    arena: Option<Arc<Arena>>,
}

impl Offered {
    /// Creates a shared file, and the offer that tells a server how to open it. The stream will
    /// lend the blocks of `payloads`, if that storage can be shared.
    pub fn new(payloads: Option<&Storage>) -> io::Result<(Self, Offer)> {
        let file = sealed_file(FILE_BYTES)?;
        let secret = rand::random::<[u8; 16]>();
        let arena = payloads.and_then(Storage::share).cloned();
        file.write_all_at(&secret, SECRET_OFFSET)?;
        write_arena_locator(&file, End::Worker, arena.as_ref())?;
        let pid = std::process::id();
        let descriptor = file.as_raw_fd() as u32;
        let offer = Offer { pid, descriptor, secret: secret.to_vec().into() };
        Ok((Self { mapping: Mapping::new(&file, End::Worker)?, file, arena }, offer))
    }

    /// Puts the file into `memory` if the server has accepted it, and frees it otherwise. Call this
    /// when the server's first message arrives.
    pub fn settle(self, memory: &SharedMemory) {
        if self.mapping.is_raised(Signal::Accepted) {
            memory.0.get_or_init(|| Shared::new(self.mapping, &self.file, self.arena));
        }
    }
}

/// The error for a file that is not the one that the peer has described.
fn wrong_file() -> io::Error {
    io::Error::other("it is another file")
}

/// Opens a [`sealed_file`] of another process, which must belong to the same user.
fn open_peer_file(pid: u64, descriptor: u64, is_writable: bool) -> io::Result<File> {
    let path = format!("/proc/{pid}/fd/{descriptor}");
    // If the peer is on another host, its process id and descriptor may refer to anything here. The
    // name is checked first, because merely opening a device can have side effects.
    if std::fs::read_link(&path)?.as_os_str() != &*format!("/memfd:{FILE_NAME} (deleted)") {
        return Err(wrong_file());
    }
    let file = File::options().read(true).write(is_writable).open(path)?;
    if file.metadata()?.uid() == rustix::process::geteuid().as_raw() {
        Ok(file)
    } else {
        Err(wrong_file())
    }
}

impl SharedMemory {
    /// Opens, on the server's side, the file that a worker has offered. This fails unless the
    /// worker is on this host and visible in `/proc`. The stream will lend the blocks of `values`,
    /// if that storage can be shared.
    pub fn accept(
        Offer { pid, descriptor, secret }: &Offer,
        values: Option<&Storage>,
    ) -> io::Result<Self> {
        let file = open_peer_file((*pid).into(), (*descriptor).into(), true)?;
        let mut found = [0; 16];
        file.read_exact_at(&mut found, SECRET_OFFSET)?;
        if found != secret[..] {
            return Err(wrong_file());
        }
        let mapping = Mapping::new(&file, End::Server)?;
        let arena = values.and_then(Storage::share);
        if !mapping.raise(Signal::Accepted) {
            return Err(io::Error::other("another stream has it"));
        }
        write_arena_locator(&file, End::Server, arena)?;
        Ok(Self(Arc::new(Shared::new(mapping, &file, arena.cloned()).into())))
    }

    /// Returns whether both ends have mapped the file.
    pub fn is_shared(&self) -> bool {
        self.0.get().is_some()
    }

    /// Returns what to send on the stream for `message`. Lends the payloads that lie in the arena,
    /// and if the rest is still large and a slot is free, stows it and returns a stand-in.
    pub fn stow<M: Stowable>(&self, mut message: M) -> M {
        let Some(Shared { mapping, lender }) = self.0.get() else { return message };
        if let Some(lender) = lender {
            lender.lock().lend(&mut message);
        }
        let length = message.encoded_len();
        if length < SMALLEST_SHARED_BYTES {
            return message;
        }
        let encode = |slot: usize, mut room: &mut [u8]| {
            if slot - M::SLOTS.start < CACHED_SLOTS {
                message.encode_raw(&mut room)
            } else {
                message.encode_raw(&mut NonTemporal(room))
            }
        };
        let Some(slot) = mapping.fill(M::SLOTS, length, encode) else { return message };
        let mut stand_in = M::default();
        *stand_in.stowed() = Some(pb::Stowed { slot: slot as u32, length: length as u32 });
        stand_in
    }

    /// Undoes [`stow`](Self::stow) at the receiver, without copying any payload.
    pub fn fetch<M: Stowable>(&self, mut message: M) -> Result<M, Status> {
        let mapping = self.0.get().map(|shared| &shared.mapping);
        let missing = || Status::invalid_argument("the stream has no such shared memory");
        if let Some(pb::Stowed { slot, length }) = *message.stowed() {
            if !M::SLOTS.contains(&(slot as usize)) {
                return Err(missing());
            }
            let loan =
                mapping.and_then(|mapping| mapping.borrow_slot(slot as usize, length as usize));
            message = M::decode(Bytes::from_owner(loan.ok_or_else(missing)?))
                .map_err(|error| Status::invalid_argument(error.to_string()))?;
        }
        for (payload, lent) in message.payloads() {
            if let Some(pb::Lent { offset, length, flag }) = lent.take() {
                let loan = mapping.and_then(|mapping| {
                    mapping.borrow_from_arena(flag as usize, offset as usize, length as usize)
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
        let worker = SharedMemory::default();
        let (offered, offer) = Offered::new(None).unwrap();
        assert_eq!(worker.stow(large(0)), large(0));
        let server = SharedMemory::accept(&offer, None).unwrap();
        offered.settle(&worker);
        let sent = Vec::from_iter((0..=REPLY_SLOTS as u8).map(|n| server.stow(large(n))));
        assert_eq!(sent.iter().position(|message| message.stowed.is_none()), Some(REPLY_SLOTS));
        let mut received =
            Vec::from_iter(sent.iter().map(|message| worker.fetch(message.clone()).unwrap()));
        received[3] = large(3);
        assert_eq!(server.stow(large(99)).stowed, sent[3].stowed);
        assert!(received.into_iter().eq((0..=REPLY_SLOTS as u8).map(large)));
    }

    #[test]
    fn a_lent_value_returns_to_its_pool_only_once_the_worker_is_done_with_it() {
        let worker = SharedMemory::default();
        let (offered, offer) = Offered::new(None).unwrap();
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
        let worker = SharedMemory::default();
        let (offered, offer) = Offered::new(None).unwrap();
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
