//! Reads LIBSVM text, in which each line has a label and then `index:value` pairs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, Read};
use std::path::Path;

use super::{DataError, Dataset, Examples, Inputs, MAX_CLASSES, MAX_DENSE_FEATURES};
use crate::cli::train::Model;

/// One row in this many is held out for testing.
const HOLD_OUT_EVERY: usize = 5;

/// The longest line, which has room for every feature written out in full.
const MAX_LINE_BYTES: u64 = 16 << 20;

struct Row {
    label: i64,
    /// The nonzero values, sorted by index.
    values: Vec<(u64, f32)>,
}

pub(super) fn read(
    path: &Path,
    mut file: impl BufRead,
    model: Model,
) -> Result<Dataset, DataError> {
    let mut rows = Vec::new();
    let mut labels = BTreeSet::new();
    let mut indices = BTreeSet::new();
    for line in 1.. {
        let mut bytes = Vec::new();
        let length = (&mut file)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut bytes)
            .map_err(DataError::io(path))?;
        let line_error = |problem| DataError::Line { path: path.into(), line, problem };
        match length as u64 {
            0 => break,
            MAX_LINE_BYTES => return Err(line_error("the line is longer than 16 MiB".into())),
            _ => {}
        }
        let Some(row) = parse(&String::from_utf8_lossy(&bytes)).map_err(line_error)? else {
            continue;
        };
        labels.insert(row.label);
        indices.extend(row.values.iter().map(|(index, _)| *index));
        if labels.len() > MAX_CLASSES {
            return Err(line_error(format!(
                "more than {MAX_CLASSES} distinct labels; the trainer only classifies"
            )));
        }
        if model == Model::Mlp && indices.len() > MAX_DENSE_FEATURES {
            return Err(line_error(format!(
                "more than {MAX_DENSE_FEATURES} distinct features, too many for a dense model; use --model logistic"
            )));
        }
        rows.push(row);
    }

    if rows.len() < HOLD_OUT_EVERY {
        Err(DataError::file(
            path,
            format!("it has {} rows; at least 5 are needed, to hold one out", rows.len()),
        ))
    } else if labels.len() < 2 {
        Err(DataError::file(path, "all rows have the same label"))
    } else if indices.is_empty() {
        Err(DataError::file(path, "no row has a feature"))
    } else {
        Ok(split(rows, &labels, &indices))
    }
}

/// Parses one line. Returns `None` if the line is blank or only a comment.
fn parse(line: &str) -> Result<Option<Row>, String> {
    let line = line.trim_start_matches('\u{feff}').trim_end();
    if line.contains(['\0', '\r']) {
        return Err("this is not UTF-8 text with LF or CRLF line ends; unpack an archive first, and for IDX files give their folder".into());
    }
    let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
    let Some(label) = words.next() else { return Ok(None) };
    // Commas in the label do not mean CSV if pairs follow, because that is LIBSVM's form for
    // several labels.
    let is_pair =
        |word: &str| word.split_once(':').is_some_and(|(_, value)| value.parse::<f64>().is_ok());
    let looks_like_csv = match words.clone().next() {
        Some(second) => {
            !is_pair(second) && (label.contains([',', ';', '|']) || !line.contains(':'))
        }
        None => label.contains([',', ';', '|']),
    };
    if looks_like_csv {
        return Err(format!(
            "{} looks like a row of a CSV file, but the trainer expects LIBSVM text, such as \"1 3:0.5 7:2\"",
            quote(line)
        ));
    }
    let label = match label.parse::<f64>() {
        Ok(number) if number.fract() == 0.0 && number.abs() < 1e15 => number as i64,
        _ => {
            return Err(format!(
                "expected a whole number as the label, got {}; the trainer reads LIBSVM text",
                quote(label)
            ));
        }
    };

    let parse_pair = |word: &str| {
        let parsed = word
            .split_once(':')
            .and_then(|(index, value)| parse_index(index).zip(value.parse::<f32>().ok()));
        match parsed {
            Some((index, value)) if value.is_finite() => Ok((index, value)),
            Some(_) => Err(format!("the value in {} is not a finite 32-bit number", quote(word))),
            None => Err(format!("expected index:value, such as 3:0.5, got {}", quote(word))),
        }
    };
    let mut values: Vec<(u64, f32)> =
        words.filter(|word| !word.starts_with("qid:")).map(parse_pair).collect::<Result<_, _>>()?;
    values.sort_by_key(|(index, _)| *index);
    if let Some(twice) = values.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        return Err(format!("index {} is given twice", twice[0].0));
    }
    values.retain(|(_, value)| *value != 0.0);
    Ok(Some(Row { label, values }))
}

/// Parses an index, which may be any 64 bits. Negative numbers are accepted because hashed features
/// are often written as signed.
fn parse_index(text: &str) -> Option<u64> {
    text.parse().or_else(|_| text.parse().map(i64::cast_unsigned)).ok()
}

/// Quotes the start of `word` for an error message.
fn quote(word: &str) -> String {
    format!("{:?}", word.chars().take(40).collect::<String>())
}

/// Splits the rows into training and test examples. Only the indices that occur get a column, so it
/// does not matter where the indices start or how large they are. Each column is divided by its
/// largest magnitude.
fn split(rows: Vec<Row>, labels: &BTreeSet<i64>, indices: &BTreeSet<u64>) -> Dataset {
    let classes: BTreeMap<_, _> = labels.iter().zip(0..).collect();
    let mut columns: BTreeMap<_, _> =
        indices.iter().zip(0_u32..).map(|(&index, column)| (index, (column, 0_f32))).collect();
    for (index, value) in rows.iter().flat_map(|row| &row.values) {
        columns.entry(*index).and_modify(|(_, largest)| *largest = largest.max(value.abs()));
    }

    let examples = |rows: Vec<(usize, Row)>| {
        let scale = |(index, value): (u64, f32)| (columns[&index].0, value / columns[&index].1);
        let convert =
            |(_, row): (_, Row)| (classes[&row.label], row.values.into_iter().map(scale).collect());
        let (labels, rows) = rows.into_iter().map(convert).unzip();
        Examples { labels, inputs: Inputs::Sparse(rows) }
    };
    let (test, train) = (1..).zip(rows).partition(|(number, _)| number % HOLD_OUT_EVERY == 0);
    Dataset {
        features: columns.len(),
        classes: classes.len(),
        ids: indices.iter().copied().collect(),
        train: examples(train),
        test: examples(test),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "1 1:2 3:-8\n-1 2:1\n1 1:4\n-1 3:2\n1 1:1 2:0.5\n-1\n";

    fn parsed(text: impl AsRef<[u8]>) -> Result<Dataset, String> {
        let data = read(Path::new("rows.txt"), text.as_ref(), Model::Mlp);
        // The indices only name the columns.
        data.map(|data| Dataset { ids: Vec::new(), ..data }).map_err(|error| error.to_string())
    }

    #[test]
    fn every_fifth_row_is_held_out_and_columns_are_scaled() {
        let data = parsed(CLEAN).unwrap();
        assert_eq!((data.features, data.classes, data.train.len()), (3, 2, 5));
        assert_eq!(
            data.train.batch(&[0, 4], 3),
            (ndarray::array![[0.5, 0.0, -1.0], [0.0; 3]], vec![1, 0])
        );
        assert_eq!(data.test.batch(&[0], 3), (ndarray::array![[0.25, 0.5, 0.0]], vec![1]));
    }

    #[test]
    fn ordinary_variations_give_the_same_data() {
        let variations = [
            CLEAN.replace('\n', "\r\n"),
            CLEAN.replace('\n', " # 9:9\n\n"),
            CLEAN.replace(' ', "\t "),
            CLEAN.replace("\n1 ", "\n+1 ").replace("-1 ", "-1.0 qid:7 "),
            CLEAN.replace("1:", "0:").replace("2:", "1:").replace("3:", "2:"),
            CLEAN.replace("3:", "18446744073709551615:"),
            CLEAN.replace("3:", "-7:").replace("2:", "-9223372036854775808:"),
            CLEAN.replace("1:2 3:-8", "3:-8e0 7:0 1:+2."),
            format!("\u{feff}# title\n{}", CLEAN.trim_end()),
        ];
        for text in variations {
            assert_eq!(parsed(&text), parsed(CLEAN), "{text}");
        }
        assert_eq!(parsed([b"# caf\xe9\n", CLEAN.as_bytes()].concat()), parsed(CLEAN));
    }

    #[test]
    fn a_broken_line_is_named() {
        for (line, cause) in [
            ("cat 1:1", "label, got \"cat\""),
            ("0.5 1:1", "label, got \"0.5\""),
            ("1,2 1:1", "label, got \"1,2\""),
            ("label,width,height", "expects LIBSVM"),
            ("1, 0.5, 12:30", "expects LIBSVM"),
            ("1;0,5;2", "expects LIBSVM"),
            ("1\t0.5\t2", "expects LIBSVM"),
            ("1 1:1,5", "got \"1:1,5\""),
            ("1 1.5:1", "got \"1.5:1\""),
            ("1 1:1 7", "got \"7\""),
            ("1 1:nan", "not a finite"),
            ("1 1:1e39", "not a finite"),
            ("1 2:1 2:1", "index 2 is given twice"),
            ("1\0 \x001\0", "not UTF-8"),
            ("# title\r1 1:1", "line ends"),
        ] {
            let message = parsed(format!("\n{CLEAN}{line}\n")).unwrap_err();
            assert!(message.starts_with("rows.txt:8: ") && message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_file_that_cannot_be_trained_on_says_why() {
        assert!(parsed("").unwrap_err().contains("0 rows"));
        assert!(parsed("1 1:1\n".repeat(5)).unwrap_err().contains("same label"));
        assert!(parsed("1\n2\n".repeat(5)).unwrap_err().contains("no row has a feature"));
        let regression: String = (0..20_000).map(|label| format!("{label} 1:1\n")).collect();
        assert!(parsed(regression).unwrap_err().starts_with("rows.txt:10001: more than 10000"));
        assert!(
            read(Path::new("endless"), std::io::BufReader::new(std::io::repeat(b'1')), Model::Mlp)
                .is_err()
        );
    }
}
