//! Tells whether a tensor has been changed, at about the speed of reading it.

use pulp::Arch;

use crate::device::cpu::vectorized;
use crate::table::mix;

const LANES: usize = 16;

/// It stays in the cache between a look at it and its copy.
pub const TILE_BYTES: usize = 32 << 10;

/// A checksum of the bytes of a tensor from `start` on, which is a multiple of [`TILE_BYTES`]. That of the
/// whole tensor is the exclusive or of those of its parts. It is no defence against forgery.
pub fn checksum(start: usize, bytes: &[u8]) -> u64 {
    let tiles = (start as u64 / TILE_BYTES as u64..).zip(bytes.chunks(TILE_BYTES));
    tiles.fold(0, |total, (number, tile)| total ^ mix(of_tile(tile) ^ number))
}

fn of_tile(bytes: &[u8]) -> u64 {
    let (lines, rest) = bytes.as_chunks::<{ LANES * 8 }>();
    let mut last = [0; LANES * 8];
    last[..rest.len()].copy_from_slice(rest);
    let (mut sums, mut weighted) = ([0_u64; LANES], [0_u64; LANES]);
    vectorized!(Arch::new(), {
        for line in lines {
            add_line(line, &mut sums, &mut weighted);
        }
        add_line(&last, &mut sums, &mut weighted);
    });
    let lanes = (0..).zip(sums.into_iter().zip(weighted));
    lanes.fold(0, |total, (lane, (sum, weighted))| total ^ mix(mix(sum ^ lane) ^ weighted))
}

/// As Fletcher's checksum. The shift keeps two changes of a word's top bit from cancelling.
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
            |values| [1, 1 + 2 * LANES].into_iter().for_each(|at| values[at] *= -1.0),
        ];
        let checksums = edits.map(|edit| {
            let mut edited = values.clone();
            edit(&mut edited);
            checksum(0, bytemuck::cast_slice(&edited))
        });
        assert_eq!(BTreeSet::from(checksums).len(), edits.len());
    }
}
