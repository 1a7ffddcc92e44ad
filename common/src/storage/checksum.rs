//! A checksum that detects changes to a tensor, at about the speed of reading the tensor.

use pulp::Arch;

use crate::simd::vectorized;
use crate::table::mix;

const LANES: usize = 16;

/// The unit in which a tensor is checksummed. A tile is small enough to stay in the cache between
/// being checksummed and being copied.
pub const TILE_BYTES: usize = 32 << 10;

/// Returns the checksum of the part of a tensor that begins at byte `start`, which is a multiple of
/// [`TILE_BYTES`]. The checksum of a whole tensor is the XOR of the checksums of its parts. It is
/// no defence against forgery.
pub fn checksum(start: usize, bytes: &[u8]) -> u64 {
    let tiles = (start as u64 / TILE_BYTES as u64..).zip(bytes.chunks(TILE_BYTES));
    tiles.fold(0, |total, (number, tile)| total ^ mix(tile_checksum(tile) ^ number))
}

fn tile_checksum(bytes: &[u8]) -> u64 {
    let (lines, rest) = bytes.as_chunks::<{ LANES * 8 }>();
    let mut last = [0; LANES * 8];
    last[..rest.len()].copy_from_slice(rest);
    let mut sums = [0_u64; LANES];
    let mut weighted = [0_u64; LANES];
    vectorized!(Arch::new(), {
        for line in lines {
            add_line(line, &mut sums, &mut weighted);
        }
        add_line(&last, &mut sums, &mut weighted);
    });
    let lanes = (0..).zip(sums.into_iter().zip(weighted));
    lanes.fold(0, |total, (lane, (sum, weighted))| total ^ mix(mix(sum ^ lane) ^ weighted))
}

/// Adds a line to the running sums, as Fletcher's checksum does. The shift keeps two changes to the
/// top bit of a word from cancelling.
#[inline(always)]
fn add_line(line: &[u8; LANES * 8], sums: &mut [u64; LANES], weighted: &mut [u64; LANES]) {
    let words: [u64; LANES] = bytemuck::cast(*line);
    for lane in 0..LANES {
        sums[lane] = sums[lane].wrapping_add(words[lane] ^ words[lane] >> 29);
        weighted[lane] = weighted[lane].wrapping_add(sums[lane]);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn edits_swaps_and_signs_all_change_it() {
        let values = Vec::from_iter((0..301).map(f64::from));
        let edits: [fn(&mut [f64]); 5] = [
            |_| {},
            |values| values[300] += 1e-9,
            |values| values.swap(3, 3 + LANES),
            |values| values.swap(3, 4),
            |values| {
                values[1] *= -1.0;
                values[1 + 2 * LANES] *= -1.0;
            },
        ];
        let checksums = edits.map(|edit| {
            let mut edited = values.clone();
            edit(&mut edited);
            checksum(0, bytemuck::cast_slice(&edited))
        });
        assert_eq!(BTreeSet::from(checksums).len(), edits.len());
    }
}
