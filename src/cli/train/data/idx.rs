//! Reads a folder in the MNIST layout, which has IDX files of images and labels for training and
//! for testing.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::{DataError, Dataset, Examples, Inputs, MAX_DENSE_FEATURES, open};

/// The type code of unsigned bytes, which is what all such data sets use.
const UNSIGNED_BYTE: u8 = 0x08;

/// The most data that a file may hold. Without a limit, a small gzipped file could fill the memory.
const MAX_FILE_BYTES: usize = 8 << 30;

pub(super) fn read(folder: &Path) -> Result<Dataset, DataError> {
    let (train, features) = read_split(folder, "train", None)?;
    let (test, _) = read_split(folder, "t10k", Some(features))?;
    let classes = train.labels.iter().chain(&test.labels).max().map_or(0, |highest| highest + 1);
    Ok(Dataset { features, classes, ids: (0..features as u64).collect(), train, test })
}

/// Reads one split, `train` or `t10k`. Returns its examples and the number of pixels in each image.
fn read_split(
    folder: &Path,
    split: &str,
    expected_pixels: Option<usize>,
) -> Result<(Examples, usize), DataError> {
    let images_path = find(folder, split, "images", 3)?;
    let labels_path = find(folder, split, "labels", 1)?;
    let ([images, height, width], pixels) = read_file(&images_path)?;
    let ([count], labels) = read_file(&labels_path)?;
    let features = height * width;
    if images != count {
        let problem =
            format!("it has {count} labels, but {} has {images} images", images_path.display());
        return Err(DataError::file(&labels_path, problem));
    }
    if let Some(expected) = expected_pixels.filter(|&expected| expected != features) {
        let problem =
            format!("its images have {features} pixels, but the training images have {expected}");
        return Err(DataError::file(&images_path, problem));
    }
    let labels = labels.into_iter().map(usize::from).collect();
    Ok((Examples { labels, inputs: Inputs::Pixels(pixels) }, features))
}

/// Finds a file under any of its usual names. Some archivers unpack `train-images-idx3-ubyte.gz` as
/// `train-images.idx3-ubyte`.
fn find(folder: &Path, split: &str, content: &str, dimensions: u8) -> Result<PathBuf, DataError> {
    let name =
        |separator, ending| format!("{split}-{content}{separator}idx{dimensions}-ubyte{ending}");
    let names = [name('-', ""), name('-', ".gz"), name('.', ""), name('.', ".gz")];
    let found = names.iter().map(|name| folder.join(name)).find(|path| path.is_file());
    found.ok_or_else(|| {
        DataError::file(folder, format!("it has neither {} nor {}", names[0], names[1]))
    })
}

/// Reads an IDX file of bytes, and returns its shape and its data.
fn read_file<const DIMENSIONS: usize>(
    path: &Path,
) -> Result<([usize; DIMENSIONS], Vec<u8>), DataError> {
    let mut file = open(path)?;
    // Memory grows with what the file holds, not with what its header claims.
    let mut read_up_to = |length: usize| {
        let mut bytes = Vec::new();
        (&mut file)
            .take(length as u64)
            .read_to_end(&mut bytes)
            .map(|_| bytes)
            .map_err(DataError::io(path))
    };
    let header = read_up_to(4 + 4 * DIMENSIONS)?;
    let shape = match header.as_chunks().0 {
        [[0, 0, UNSIGNED_BYTE, dimensions], sizes @ ..]
            if usize::from(*dimensions) == DIMENSIONS =>
        {
            <[[u8; 4]; DIMENSIONS]>::try_from(sizes).ok()
        }
        _ => None,
    };
    let Some(shape) = shape.map(|sizes| sizes.map(|size| u32::from_be_bytes(size) as usize)) else {
        return Err(DataError::file(
            path,
            format!("it is not an IDX file of bytes in {DIMENSIONS} dimensions"),
        ));
    };

    let product =
        |sizes: &[usize]| sizes.iter().fold(1_usize, |product, &size| product.saturating_mul(size));
    let length = product(&shape);
    if !(1..=MAX_FILE_BYTES).contains(&length) || product(&shape[1..]) > MAX_DENSE_FEATURES {
        let problem = format!(
            "its shape {shape:?} is empty, or past 8 GiB or {MAX_DENSE_FEATURES} pixels an image"
        );
        return Err(DataError::file(path, problem));
    }
    let data = read_up_to(length + 1)?;
    if data.len() != length {
        let found = if data.len() > length { "more".into() } else { data.len().to_string() };
        return Err(DataError::file(
            path,
            format!("its shape {shape:?} needs {length} bytes, but it has {found}"),
        ));
    }
    Ok((shape, data))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::write::GzEncoder;

    use super::*;

    fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
        let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
        [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(data.iter().copied()).collect()
    }

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    fn with_test_images(name: &str, test_images: &[u8]) -> Result<Dataset, String> {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
        write("train-images-idx3-ubyte", &idx(&[2, 1, 2], &[0, 255, 51, 0]));
        write("train-labels-idx1-ubyte.gz", &gzip(&idx(&[2], &[0, 1])));
        write("t10k-labels.idx1-ubyte", &idx(&[1], &[2]));
        write(name, test_images);
        Dataset::load(Some(folder.path()), crate::cli::train::Model::Mlp)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn files_are_read_gzipped_or_not_whatever_their_name() {
        let images = idx(&[1, 2, 1], &[255, 0]);
        let data = with_test_images("t10k-images-idx3-ubyte", &images).unwrap();
        assert_eq!((data.features, data.classes), (2, 3));
        assert_eq!(
            data.train.batch(&[1, 0], 2),
            (ndarray::array![[0.2, 0.0], [0.0, 1.0]], vec![1, 0])
        );
        assert_eq!(with_test_images("t10k-images-idx3-ubyte.gz", &gzip(&images)).unwrap(), data);
        assert_eq!(with_test_images("t10k-images-idx3-ubyte.gz", &images).unwrap(), data);
    }

    #[test]
    fn a_broken_file_is_named() {
        let name = "t10k-images-idx3-ubyte";
        for (bytes, cause) in [
            (b"<html>".to_vec(), "not an IDX file"),
            (idx(&[1, 1, 2], &[])[..10].to_vec(), "not an IDX file"),
            (idx(&[1, 1, 2], &[1]), "needs 2 bytes, but it has 1"),
            (idx(&[1, 1, 2], &[1, 2, 3]), "but it has more"),
            (idx(&[u32::MAX; 3], &[]), "past 8 GiB"),
            (idx(&[0, 1, 2], &[]), "is empty"),
            (idx(&[1, 1, 3], &[1, 2, 3]), "3 pixels"),
            (idx(&[2, 1, 2], &[1, 2, 3, 4]), "1 labels"),
            (gzip(&idx(&[1, 1, 2], &[1, 2]))[..20].to_vec(), ""),
        ] {
            let message = with_test_images(name, &bytes).unwrap_err();
            assert!(message.contains(name) && message.contains(cause), "{message}");
        }
        assert!(
            with_test_images("other", &[])
                .unwrap_err()
                .contains("neither t10k-images-idx3-ubyte nor")
        );
    }
}
