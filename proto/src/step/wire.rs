//! Converts the messages of `step.proto`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::optim::{ExactSum, History};

use super::*;
use crate::bucket::wire::{
    Optimizers, decode_bucket, decode_form, decode_magnitude, decode_outcome, encode_bucket,
    encode_form, encode_outcome,
};
use crate::cluster::{self as pb, content, proposal, step_reply, step_request, tally};
use crate::wire::types::enumeration;
use crate::wire::{Result, malformed, micros, required};

enumeration!(
    encode_wish,
    decode_wish,
    Wish,
    proposal::Wish,
    [Idle = Idle, Discard = Discard, Skip = Skip, Commit = Commit, Interim = Interim]
);

enumeration!(
    encode_subject,
    decode_subject,
    Subject,
    pb::read::Subject,
    [Touched = Touched, Sums = Sums, SquaredNorms = SquaredNorms, State = State]
);

pub(crate) fn encode_series(SeriesId { clock, owner }: SeriesId) -> Option<pb::Series> {
    Some(pb::Series { clock, owner })
}

pub(crate) fn decode_series(series: Option<pb::Series>) -> Result<SeriesId> {
    required(series, "series").map(|pb::Series { clock, owner }| SeriesId { clock, owner })
}

/// Refuses a count that is so large that incrementing it could overflow.
pub(crate) fn decode_count(count: u64) -> Result<u64> {
    if count < u64::MAX / 2 { Ok(count) } else { Err(malformed("a count is out of range")) }
}

pub(crate) fn encode_history(history: Option<History>) -> Bytes {
    serde_json::json!(history).to_string().into()
}

pub(crate) fn decode_history(json: &[u8]) -> Result<Option<History>> {
    let history: Option<History> = serde_json::from_slice(json).map_err(malformed)?;
    if let Some(history) = &history {
        decode_count(history.steps())?;
    }
    Ok(history)
}

fn encode_range(Range { start, end }: Range<KeyId>) -> pb::KeyRange {
    pb::KeyRange { start, end }
}

/// Checks that the ranges are not empty, are in ascending order, and do not overlap.
fn check_ascending<'a>(mut ranges: impl Iterator<Item = &'a Range<KeyId>> + Clone) -> Result<()> {
    let bounds = ranges.clone().flat_map(|range| [range.start, range.end]);
    if !bounds.is_sorted() || ranges.any(Range::is_empty) {
        return Err(malformed("ranges of keys are out of order"));
    }
    Ok(())
}

pub(crate) fn encode_content(content: Content) -> pb::Content {
    let kind = match content {
        Content::Gradient { form, weight, mass, magnitude, is_repeat: repeat } => {
            let form = encode_form(form);
            content::Kind::Gradient(content::Gradient { form, weight, mass, magnitude, repeat })
        }
        Content::EditedSum => content::Kind::EditedSum(pb::Empty {}),
        Content::Weights => content::Kind::Weights(pb::Empty {}),
        Content::LowestRankWeights => content::Kind::LowestRankWeights(pb::Empty {}),
        Content::State(history) => content::Kind::State(encode_history(history)),
        Content::Rows => content::Kind::Rows(pb::Empty {}),
        Content::DeletedRows => content::Kind::DeletedRows(pb::Empty {}),
    };
    pb::Content { kind: Some(kind) }
}

pub(crate) fn decode_content(content: pb::Content) -> Result<Content> {
    Ok(match required(content.kind, "content")? {
        content::Kind::Gradient(content::Gradient { form, weight, mass, magnitude, repeat }) => {
            let form = decode_form(form)?;
            let magnitude = decode_magnitude(magnitude)?;
            Content::Gradient { form, weight, mass, magnitude, is_repeat: repeat }
        }
        content::Kind::EditedSum(_) => Content::EditedSum,
        content::Kind::Weights(_) => Content::Weights,
        content::Kind::LowestRankWeights(_) => Content::LowestRankWeights,
        content::Kind::State(history) => Content::State(decode_history(&history)?),
        content::Kind::Rows(_) => Content::Rows,
        content::Kind::DeletedRows(_) => Content::DeletedRows,
    })
}

fn encode_proposal(proposal: &Proposal, optimizers: &mut Optimizers) -> pb::Proposal {
    let Proposal { wish, ref updates, next_number, keeps_sums, mark } = *proposal;
    let encode = |KeyUpdate { keys, update, scale, group }| proposal::KeyUpdate {
        keys: Some(encode_range(keys)),
        update: Some(optimizers.encode(update)),
        scale,
        group,
    };
    let updates = updates.iter().cloned().map(encode).collect();
    pb::Proposal { wish: encode_wish(wish), updates, next_number, keeps_sums, mark }
}

fn decode_proposal(proposal: pb::Proposal, optimizers: &Optimizers) -> Result<Arc<Proposal>> {
    let pb::Proposal { wish, updates, next_number, keeps_sums, mark } = proposal;
    let decode = |proposal::KeyUpdate { keys, update, scale, group }| {
        let pb::KeyRange { start, end } = required(keys, "keys")?;
        let update = optimizers.decode(required(update, "update")?)?;
        Ok(KeyUpdate { keys: start..end, update, scale, group })
    };
    let updates = updates.into_iter().map(decode).collect::<Result<Vec<_>>>()?;
    check_ascending(updates.iter().map(|each| &each.keys))?;
    let wish = decode_wish(wish)?;
    let next_number = decode_count(next_number)?;
    Ok(Arc::new(Proposal { wish, updates, next_number, keeps_sums, mark }))
}

pub(crate) fn encode_tally(tally: &Tally, optimizers: &mut Optimizers) -> pb::Tally {
    let bins = tally.squared_norms.iter().flat_map(|(&group, sum)| {
        sum.bins.iter().map(move |(&bin, &count)| tally::NormBin {
            group,
            bin,
            high: (count >> u64::BITS) as u64,
            low: count as u64,
        })
    });
    let failure = |(key, outcome)| tally::KeyFailure { key, outcome: encode_outcome(outcome) };
    pb::Tally {
        proposal: tally.proposal.as_ref().map(|proposal| encode_proposal(proposal, optimizers)),
        leader: tally.leader.map(|Seniority { since, rank }| pb::Seniority { since, rank }),
        roster: tally.roster,
        absent: tally.absent.clone(),
        unanimous: tally.is_unanimous,
        touched: tally.touched.0.clone().into_iter().collect(),
        failure: tally.failure.clone().map(failure),
        squared_norms: bins.collect(),
        bound: tally.bound,
        refused_rows: tally.refused_rows.clone().into_iter().collect(),
        previews_hold: tally.previews_hold,
    }
}

pub(crate) fn decode_tally(tally: pb::Tally, optimizers: &Optimizers) -> Result<Arc<Tally>> {
    let mut squared_norms = BTreeMap::<_, ExactSum>::new();
    for tally::NormBin { group, bin, high, low } in tally.squared_norms {
        let count = u128::from(high) << u64::BITS | u128::from(low);
        squared_norms.entry(group).or_default().bins.insert(bin, count);
    }
    Ok(Arc::new(Tally {
        proposal: tally.proposal.map(|each| decode_proposal(each, optimizers)).transpose()?,
        leader: tally.leader.map(|pb::Seniority { since, rank }| Seniority { since, rank }),
        roster: tally.roster,
        absent: tally.absent,
        is_unanimous: tally.unanimous,
        touched: KeySet(tally.touched.into_iter().collect()),
        failure: tally.failure.map(|failure| (failure.key, decode_outcome(failure.outcome))),
        squared_norms,
        bound: decode_magnitude(tally.bound)?,
        refused_rows: tally.refused_rows.into_iter().collect(),
        previews_hold: tally.previews_hold,
    }))
}

fn encode_parts(Parts { sent, total, finished }: Parts) -> pb::Parts {
    pb::Parts { sent, total, finished }
}

fn decode_parts(pb::Parts { sent, total, finished }: pb::Parts) -> Result<Parts> {
    if total > MAX_PARTS || finished.iter().any(|&part| part >= total) {
        return Err(malformed("a step has no such parts"));
    }
    Ok(Parts { sent, total, finished })
}

fn encode_intent(intent: Intent, optimizers: &mut Optimizers) -> pb::Intent {
    let Intent { proposal, since, has_withheld, digest, quorum } = intent;
    let proposal = Some(encode_proposal(&proposal, optimizers));
    let (quorum, grace) = quorum.unwrap_or_default();
    pb::Intent { proposal, since, has_withheld, digest, quorum, grace_micros: micros(grace) }
}

fn decode_intent(intent: pb::Intent, optimizers: &Optimizers) -> Result<Intent> {
    let pb::Intent { proposal, since, has_withheld, digest, quorum, grace_micros } = intent;
    let proposal = decode_proposal(required(proposal, "proposal")?, optimizers)?;
    let quorum = (quorum > 0).then_some((quorum, Duration::from_micros(grace_micros)));
    Ok(Intent { proposal, since, has_withheld, digest, quorum })
}

pub(crate) fn encode_request(
    request: StepRequest,
    optimizers: &mut Optimizers,
) -> step_request::Kind {
    use step_request::Kind;
    match request {
        StepRequest::Contribute(contribution) => {
            let Contribution { sequence, bucket, keys, priority, part, content, payload } =
                *contribution;
            let bucket = encode_bucket(bucket, keys);
            let content = Some(encode_content(content));
            Kind::Contribute(pb::Contribution {
                sequence,
                bucket,
                priority,
                content,
                payload,
                part,
                lent: None,
            })
        }
        StepRequest::Seal { sent, intent, parts } => Kind::Seal(pb::Seal {
            parts: parts.map(encode_parts),
            sent,
            intent: intent.map(|each| encode_intent(each, optimizers)),
        }),
        StepRequest::Read(Read { ticket, subject, keys, is_current }) => Kind::Read(pb::Read {
            ticket,
            subject: encode_subject(subject),
            keys: keys.into_iter().map(encode_range).collect(),
            current: is_current,
        }),
        StepRequest::Parts(parts) => Kind::Parts(encode_parts(parts)),
        StepRequest::Resolve => Kind::Resolve(pb::Empty {}),
        StepRequest::GoWithout(ranks) => Kind::GoWithout(pb::Ranks { ranks }),
        StepRequest::Decide(decision) => Kind::Decide(encode_tally(&decision, optimizers)),
    }
}

pub(crate) fn decode_request(
    kind: step_request::Kind,
    optimizers: &Optimizers,
) -> Result<StepRequest> {
    use step_request::Kind;
    Ok(match kind {
        Kind::Contribute(pb::Contribution {
            sequence,
            bucket,
            priority,
            part,
            content,
            payload,
            ..
        }) => {
            let (bucket, keys) = decode_bucket(bucket)?;
            let content = decode_content(required(content, "content")?)?;
            let sequence = decode_count(sequence)?;
            StepRequest::Contribute(Box::new(Contribution {
                sequence,
                bucket,
                keys,
                priority,
                part,
                content,
                payload,
            }))
        }
        Kind::Seal(pb::Seal { sent, intent, parts }) => StepRequest::Seal {
            parts: parts.map(decode_parts).transpose()?,
            sent,
            intent: intent.map(|each| decode_intent(each, optimizers)).transpose()?,
        },
        Kind::Read(pb::Read { ticket, subject, keys, current }) => {
            let keys = Vec::from_iter(keys.into_iter().map(|range| range.start..range.end));
            check_ascending(keys.iter())?;
            StepRequest::Read(Read {
                ticket,
                subject: decode_subject(subject)?,
                keys,
                is_current: current,
            })
        }
        Kind::Parts(parts) => StepRequest::Parts(decode_parts(parts)?),
        Kind::Resolve(_) => StepRequest::Resolve,
        Kind::GoWithout(pb::Ranks { ranks }) => StepRequest::GoWithout(ranks),
        Kind::Decide(decision) => StepRequest::Decide(decode_tally(decision, optimizers)?),
    })
}

pub(crate) fn encode_reply(reply: StepReply, optimizers: &mut Optimizers) -> step_reply::Kind {
    use step_reply::Kind;
    match reply {
        StepReply::Voted(vote) => Kind::Voted(encode_tally(&vote, optimizers)),
        StepReply::Ended { decision, steps, mark } => Kind::Ended(step_reply::Ended {
            decision: Some(encode_tally(&decision, optimizers)),
            steps,
            mark,
        }),
        StepReply::Piece(piece) => {
            let Piece { ticket, bucket, keys, payload, history } = *piece;
            let bucket = encode_bucket(bucket, keys);
            let history = encode_history(history);
            Kind::Piece(step_reply::Piece { ticket, bucket, payload, history })
        }
        StepReply::HasParts(count) => Kind::HasParts(count),
        StepReply::Listing { ticket, pieces, touched } => Kind::Listing(step_reply::Listing {
            ticket,
            pieces,
            touched: touched.0.into_iter().collect(),
        }),
    }
}

pub(crate) fn decode_reply(kind: step_reply::Kind, optimizers: &Optimizers) -> Result<StepReply> {
    use step_reply::Kind;
    Ok(match kind {
        Kind::Voted(vote) => StepReply::Voted(decode_tally(vote, optimizers)?),
        Kind::Ended(step_reply::Ended { decision, steps, mark }) => StepReply::Ended {
            decision: decode_tally(required(decision, "decision")?, optimizers)?,
            steps: decode_count(steps)?,
            mark,
        },
        Kind::Piece(step_reply::Piece { ticket, bucket, payload, history }) => {
            let (bucket, keys) = decode_bucket(bucket)?;
            let history = decode_history(&history)?;
            StepReply::Piece(Box::new(Piece { ticket, bucket, keys, payload, history }))
        }
        Kind::HasParts(count) => StepReply::HasParts(count),
        Kind::Listing(step_reply::Listing { ticket, pieces, touched }) => {
            StepReply::Listing { ticket, pieces, touched: KeySet(touched.into_iter().collect()) }
        }
    })
}
