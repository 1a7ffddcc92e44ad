//! Shared memory beside a stream between two processes of one host.
//!
//! A large message is encoded into a slot, and the stream carries only the slot's number. The
//! receiver's `bytes` fields point into the slot, which is free again when the last is dropped. A
//! message that finds no free slot takes the stream, so nothing ever waits for one.
//!
//! The worker makes the file, and the server opens it through `/proc`. The server then names the arena of
//! the shard's thread, which the worker opens in the same way. Values that lie there are not copied at all.

mod lender;
mod mapping;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use gradmill_common::storage::arena::{FILE_NAME, sealed_file};
use gradmill_common::storage::{PastCache, SMALLEST_SHARED_BYTES, Storage};
use gradmill_proto::cluster as pb;
use prost::Message;
use tonic::Status;

pub use self::lender::Lender;
use self::mapping::{ARENA_AT, FILE_BYTES, Mapping, REQUEST_SLOTS, SECRET_AT, SLOTS, Signal};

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
}

impl Stowable for pb::Requests {
    const SLOTS: std::ops::Range<usize> = 0..REQUEST_SLOTS;

    fn stowed(&mut self) -> &mut Option<pb::Stowed> {
        &mut self.stowed
    }
}

impl Stowable for pb::Replies {
    const SLOTS: std::ops::Range<usize> = REQUEST_SLOTS..SLOTS;

    fn stowed(&mut self) -> &mut Option<pb::Stowed> {
        &mut self.stowed
    }
}

/// One stream's shared memory, once both ends have it.
#[derive(Debug, Clone, Default)]
pub struct SharedMemory(Arc<OnceLock<Arc<Mapping>>>);

/// The worker's file, until the server has answered. Dropping it closes the descriptor.
#[derive(Debug)]
pub struct Offered {
    mapping: Mapping,
    file: File,
}

impl Offered {
    /// Makes a file, and what tells a server of it.
    pub fn new() -> io::Result<(Self, Offer)> {
        let (file, secret) = (sealed_file(FILE_BYTES)?, rand::random::<[u8; 16]>());
        file.write_all_at(&secret, SECRET_AT)?;
        let (pid, descriptor) = (std::process::id(), file.as_raw_fd() as u32);
        let offer = Offer { pid, descriptor, secret: secret.to_vec().into() };
        Ok((Self { mapping: Mapping::new(&file)?, file }, offer))
    }

    /// At the server's first answer: gives `memory` the file if it was accepted, or else frees it.
    pub fn settle(self, memory: &SharedMemory) {
        if !self.mapping.is_raised(Signal::Accepted) {
            return;
        }
        if let Err(error) = self.open_arena() {
            tracing::debug!("values will be copied out of the server's memory: {error}");
        }
        memory.0.get_or_init(|| Arc::new(self.mapping));
    }

    fn open_arena(&self) -> io::Result<()> {
        let mut words = [0_u64; 3];
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut words), ARENA_AT)?;
        let [pid, descriptor, inode] = words;
        let arena = open(pid, descriptor, false)?;
        if arena.metadata()?.ino() != inode {
            return Err(foreign());
        }
        self.mapping.map_arena(&arena)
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
    ) -> io::Result<(Self, Option<Lender>)> {
        let (file, mut found) = (open((*pid).into(), (*descriptor).into(), true)?, [0; 16]);
        file.read_exact_at(&mut found, SECRET_AT)?;
        if found != secret[..] {
            return Err(foreign());
        }
        let (mapping, arena) = (Arc::new(Mapping::new(&file)?), values.and_then(Storage::share));
        if let Some(arena) = arena {
            let words = [
                std::process::id().into(),
                arena.file().as_raw_fd() as u64,
                arena.file().metadata()?.ino(),
            ];
            file.write_all_at(bytemuck::cast_slice(&words), ARENA_AT)?;
        }
        if !mapping.raise(Signal::Accepted) {
            return Err(io::Error::other("another stream has it"));
        }
        let lender = arena.map(|arena| Lender::new(mapping.clone(), arena.clone(), *pid));
        Ok((Self(Arc::new(mapping.into())), lender))
    }

    /// Whether both ends have it.
    pub fn is_shared(&self) -> bool {
        self.0.get().is_some()
    }

    /// What to send for `message`.
    pub fn stow<M: Stowable>(&self, message: M) -> M {
        let Some(mapping) = self.0.get() else { return message };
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
        let Some(pb::Stowed { slot, length }) = *message.stowed() else { return Ok(message) };
        let (slot, length) = (slot as usize, length as usize);
        let mapping = self.0.get().filter(|_| M::SLOTS.contains(&slot));
        let Some(loan) = mapping.and_then(|mapping| mapping.borrow_slot(slot, length)) else {
            return Err(Status::invalid_argument("the stream has no such slot of shared memory"));
        };
        M::decode(Bytes::from_owner(loan))
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }

    /// Undoes [`Lender::lend`].
    pub fn borrow_values(&self, message: &mut pb::Replies) -> Result<(), Status> {
        for reply in &mut message.replies {
            if let Some(pb::reply::Kind::Bucket(reply)) = &mut reply.kind
                && let Some(pb::Lent { offset, length, flag }) = reply.lent.take()
            {
                let loan = self.0.get().and_then(|mapping| {
                    mapping.borrow_value(flag as usize, offset as usize, length as usize)
                });
                let loan = loan.ok_or_else(|| {
                    Status::invalid_argument("the server has lent no such memory")
                })?;
                reply.value = Some(Bytes::from_owner(loan));
            }
        }
        Ok(())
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
        let (worker, (offered, offer)) = (SharedMemory::default(), Offered::new().unwrap());
        assert_eq!(worker.stow(large(0)), large(0));
        let server = SharedMemory::accept(&offer, None).unwrap().0;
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
        let (worker, (offered, offer)) = (SharedMemory::default(), Offered::new().unwrap());
        let values = Storage::new(gradmill_common::device::Context::Cpu);
        let mut lender = SharedMemory::accept(&offer, Some(&values)).unwrap().1.unwrap();
        offered.settle(&worker);
        let block = values.copy_of(&vec![7; SMALLEST_SHARED_BYTES][..]).unwrap();
        let mut message = reply(Arc::new(block).lend().unwrap());
        lender.lend(&mut message);
        assert!(message.encoded_len() < 100);

        worker.borrow_values(&mut message).unwrap();
        lender.lend(&mut pb::Replies::default());
        assert_eq!((&message, values.stats().pooled_bytes), (&large(7), 0));
        drop(message);
        lender.lend(&mut pb::Replies::default());
        assert_eq!(values.stats().used_bytes, 0);
    }

    #[test]
    fn only_the_offered_file_is_accepted_and_only_its_slots_are_read() {
        let (worker, (offered, offer)) = (SharedMemory::default(), Offered::new().unwrap());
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
