//! Shared memory beside a stream between two processes of one host.
//!
//! A large message is encoded into a slot, and the stream carries only the slot's number. The
//! receiver's `bytes` fields point into the slot, which is free again when the last is dropped. A
//! message that finds no free slot takes the stream, so nothing ever waits for one.
//!
//! The worker makes the file with `memfd_create`. It has no name, so nothing is left after a kill,
//! and only those who may look into the worker's process can open it. It takes no room in /dev/shm.
#![allow(unsafe_code)]

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use bytes::Bytes;
use gradmill_proto::cluster as pb;
use memmap2::MmapRaw;
use prost::Message;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use tonic::Status;

/// What a worker tells a server of its file.
pub type Offer = pb::SharedMemory;

const NAME: &str = "gradmill";

/// A smaller message costs no more in the stream.
const SMALLEST_BYTES: usize = 16 << 10;

/// A full batch and one more slice. Only the pages that are used take memory.
const SLOT_BYTES: usize = 3 << 19;

/// A server keeps a push until its round closes, but a worker is soon done with a reply.
const REQUEST_SLOTS: usize = 128;
const REPLY_SLOTS: usize = 48;
const SLOTS: usize = REQUEST_SLOTS + REPLY_SLOTS;

/// The first page has a byte for each slot that says whether it is taken, then one that the server
/// sets once it has opened the file, and then the secret.
const HEADER_BYTES: usize = 4096;
const ACCEPTED: usize = SLOTS;
const SECRET_AT: u64 = ACCEPTED as u64 + 1;
const FILE_BYTES: usize = HEADER_BYTES + SLOTS * SLOT_BYTES;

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

/// One stream's shared memory, if it has any.
#[derive(Debug, Clone, Default)]
pub struct SharedMemory(Option<Arc<Mapping>>);

#[derive(Debug)]
struct Mapping {
    map: MmapRaw,
    /// The worker keeps it open for the server to find.
    _file: Option<File>,
}

impl SharedMemory {
    /// The worker's side. It is not used until the server has accepted.
    pub fn offer() -> io::Result<(Self, Offer)> {
        let file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        let secret: [u8; 16] = rand::random();
        file.set_permissions(Permissions::from_mode(0o600))?;
        file.set_len(FILE_BYTES as u64)?;
        file.write_all_at(&secret, SECRET_AT)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let (pid, descriptor) = (std::process::id(), file.as_raw_fd() as u32);
        let mapping = Mapping { map: MmapRaw::map_raw(&file)?, _file: Some(file) };
        Ok((
            Self(Some(Arc::new(mapping))),
            Offer { pid, descriptor, secret: secret.to_vec().into() },
        ))
    }

    /// The server's side. It fails unless the worker is on this host, and in sight.
    pub fn accept(Offer { pid, descriptor, secret }: &Offer) -> io::Result<Self> {
        let (path, foreign) =
            (format!("/proc/{pid}/fd/{descriptor}"), || io::Error::other("it is another file"));
        // On another host the numbers may mean anything, and merely opening a device has effects.
        if std::fs::read_link(&path)?.as_os_str() != &*format!("/memfd:{NAME} (deleted)") {
            return Err(foreign());
        }
        let (file, mut found) = (File::options().read(true).write(true).open(path)?, [0; 16]);
        file.read_exact_at(&mut found, SECRET_AT)?;
        // Touching a page that a file has lost would kill this process.
        let is_whole = fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            && file.metadata()?.len() == FILE_BYTES as u64;
        if !is_whole || found != secret[..] {
            return Err(foreign());
        }
        let mapping = Mapping { map: MmapRaw::map_raw(&file)?, _file: None };
        match mapping.flag(ACCEPTED).swap(1, Ordering::AcqRel) {
            0 => Ok(Self(Some(Arc::new(mapping)))),
            _ => Err(io::Error::other("another stream has it")),
        }
    }

    /// Whether both ends have it.
    pub fn is_shared(&self) -> bool {
        self.0.as_ref().is_some_and(|mapping| mapping.flag(ACCEPTED).load(Ordering::Acquire) != 0)
    }

    /// What to send for `message`. The lowest free slot is the likeliest to be in cache.
    pub fn stow<M: Stowable>(&self, message: M) -> M {
        let Some(mapping) = self.0.as_ref().filter(|_| self.is_shared()) else { return message };
        let length = message.encoded_len();
        let take = |&slot: &usize| {
            let flag = mapping.flag(slot);
            flag.load(Ordering::Relaxed) == 0 && flag.swap(1, Ordering::Acquire) == 0
        };
        let fits = (SMALLEST_BYTES..=SLOT_BYTES).contains(&length);
        let Some(slot) = fits.then(|| M::SLOTS.into_iter().find(take)).flatten() else {
            return message;
        };
        // SAFETY: the bytes are within the slot. Its flag has just given it to this thread, and the
        // receiver looks at it only once the stream has brought its number.
        let mut room = unsafe { std::slice::from_raw_parts_mut(mapping.slot(slot), length) };
        message.encode_raw(&mut room);
        let mut stand_in = M::default();
        *stand_in.stowed() = Some(pb::Stowed { slot: slot as u32, length: length as u32 });
        stand_in
    }

    /// Undoes [`stow`](Self::stow).
    pub fn fetch<M: Stowable>(&self, mut message: M) -> Result<M, Status> {
        let Some(pb::Stowed { slot, length }) = *message.stowed() else { return Ok(message) };
        let (slot, length) = (slot as usize, length as usize);
        let Some(mapping) =
            self.0.clone().filter(|_| M::SLOTS.contains(&slot) && length <= SLOT_BYTES)
        else {
            return Err(Status::invalid_argument("the stream has no such slot of shared memory"));
        };
        M::decode(Bytes::from_owner(Loan { mapping, slot, length }))
            .map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

impl Mapping {
    fn flag(&self, index: usize) -> &AtomicU8 {
        assert!(index <= ACCEPTED);
        // SAFETY: the byte is in the header, where both sides use it only as an atomic.
        unsafe { AtomicU8::from_ptr(self.map.as_mut_ptr().add(index)) }
    }

    fn slot(&self, slot: usize) -> *mut u8 {
        assert!(slot < SLOTS);
        self.map.as_mut_ptr().wrapping_add(HEADER_BYTES + slot * SLOT_BYTES)
    }
}

/// A slot that has been received.
struct Loan {
    mapping: Arc<Mapping>,
    slot: usize,
    length: usize,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `fetch` has checked the bounds, and the file cannot shrink. The sender leaves the
        // slot alone until its flag is cleared. It is trusted with that, being one of our own user.
        unsafe { std::slice::from_raw_parts(self.mapping.slot(self.slot), self.length) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.mapping.flag(self.slot).store(0, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn large(filler: u8) -> pb::Replies {
        let value = Some(vec![filler; SMALLEST_BYTES].into());
        let kind = Some(pb::reply::Kind::Slice(pb::SliceReply { value, ..Default::default() }));
        pb::Replies { replies: vec![pb::Reply { kind }], ..Default::default() }
    }

    #[test]
    fn a_slot_is_reused_only_once_it_is_dropped_and_the_stream_takes_the_overflow() {
        let (worker, offer) = SharedMemory::offer().unwrap();
        assert_eq!(worker.stow(large(0)), large(0));
        let server = SharedMemory::accept(&offer).unwrap();
        let sent = Vec::from_iter((0..=REPLY_SLOTS as u8).map(|n| server.stow(large(n))));
        assert_eq!(sent.iter().position(|message| message.stowed.is_none()), Some(REPLY_SLOTS));
        let mut received =
            Vec::from_iter(sent.iter().map(|each| worker.fetch(each.clone()).unwrap()));
        received[3] = large(3);
        assert_eq!(server.stow(large(99)).stowed, sent[3].stowed);
        assert!(received.into_iter().eq((0..=REPLY_SLOTS as u8).map(large)));
    }

    #[test]
    fn only_the_offered_file_is_accepted_and_only_its_slots_are_read() {
        let (worker, offer) = SharedMemory::offer().unwrap();
        let path = format!("/proc/{}/fd/{}", offer.pid, offer.descriptor);
        assert_eq!(std::fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
        let other = File::open(std::env::current_exe().unwrap()).unwrap();
        for wrong in [
            Offer { secret: vec![0; 16].into(), ..offer.clone() },
            Offer { descriptor: other.as_raw_fd() as u32, ..offer.clone() },
            Offer { pid: u32::MAX, ..offer.clone() },
        ] {
            assert!(SharedMemory::accept(&wrong).is_err() && !worker.is_shared());
        }
        assert!(SharedMemory::accept(&offer).is_ok() && SharedMemory::accept(&offer).is_err());
        for (slot, length) in [(0, 1), (SLOTS, 1), (REQUEST_SLOTS, SLOT_BYTES + 1)] {
            let stowed = Some(pb::Stowed { slot: slot as u32, length: length as u32 });
            assert!(worker.fetch(pb::Replies { stowed, ..Default::default() }).is_err());
        }
    }
}
