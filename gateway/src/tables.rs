//! Turns the requests on embedding tables and their rows into calls on the store.

use gradmill_common::Result;
use gradmill_common::key::Key;
use gradmill_common::table::{Expiry, Retention, RowInit};
use gradmill_proto::v1 as pb;
use gradmill_proto::v1::init_table_request::ExpireAfter;
use gradmill_worker::{Missing, TableOptions};

use crate::convert::*;
use crate::limits::ReplyLimit;
use crate::verbs::{Answer, Verbs};

impl Verbs {
    pub(crate) fn init_table(
        &self,
        request: pb::InitTableRequest,
    ) -> Answer<pb::InitTableResponse> {
        let dtype = decode_dtype(request.data_type)?;
        let init =
            if request.init.is_empty() { RowInit::default() } else { request.init.parse()? };
        let mut options = TableOptions::new(request.dim as usize)
            .dtype(dtype)
            .init(init, request.scale.unwrap_or(1.0))
            .seed(request.seed)
            .with(decode_options(request.options)?);
        if let Some(storage) = request.storage {
            options = options.storage(decode_dtype(storage)?);
        }
        let expiry = request.expire_after.map(|age| match age {
            ExpireAfter::ExpireAfterRounds(rounds) => Ok(Expiry::Rounds(rounds)),
            ExpireAfter::ExpireAfterSeconds(seconds) => Expiry::from_seconds(seconds),
        });
        let pb::InitTableRequest { admit_after, max_candidates, max_rows, .. } = request;
        let options = options.retention(Retention {
            admit_after,
            max_candidates,
            expire_after: expiry.transpose()?,
            max_rows,
        });
        self.worker().init_table(decode_keys(&request.keys)?, options)?;
        Ok(pb::InitTableResponse {})
    }

    pub(crate) fn pull_rows(
        &self,
        request: pb::PullRowsRequest,
        mut limit: ReplyLimit,
    ) -> Answer<pb::PullRowsResponse> {
        let (ids, tensors) = split(request.tables);
        let keys = keys_of(&tensors)?;
        let empty = |(key, ids): (_, &Vec<u64>)| self.worker().empty_rows(key, ids.len());
        let outs = keys.iter().zip(&ids).map(empty).collect::<Result<Vec<_>>>()?;
        outs.iter().try_for_each(|out| limit.add(out.layout(), request.as_values))?;
        let missing = if request.missing.is_empty() {
            Missing::default()
        } else {
            request.missing.parse()?
        };
        let dropped = self
            .transfer(request.priority, None)
            .missing(missing)
            .pull_rows(keys, &ids[..], &outs)?
            .dropped;
        let encode = |(requested, out): (pb::Tensor, _)| {
            encode_tensor(requested.key, out, request.as_values)
        };
        let tensors = tensors.into_iter().zip(&outs).map(encode).collect::<Result<_>>()?;
        Ok(pb::PullRowsResponse { tensors, dropped: encode_keys(dropped) })
    }

    pub(crate) fn push_rows(&self, request: pb::PushRowsRequest) -> Answer<pb::PushRowsResponse> {
        let (ids, tensors) = split(request.tables);
        let (keys, rows) = decode_tensors(&tensors)?;
        let transfer = self.transfer(request.priority, request.weight);
        self.push_once(&keys, &tensors, request.round, || {
            transfer.push_rows(&keys, &ids[..], &rows)
        })?;
        Ok(pb::PushRowsResponse {})
    }

    pub(crate) fn set_rows(&self, request: pb::SetRowsRequest) -> Answer<pb::SetRowsResponse> {
        let (ids, tensors) = split(request.tables);
        let (keys, rows) = decode_tensors(&tensors)?;
        self.worker().set_rows(keys, &ids[..], &rows)?;
        Ok(pb::SetRowsResponse {})
    }

    pub(crate) fn delete_rows(
        &self,
        request: pb::DeleteRowsRequest,
    ) -> Answer<pb::DeleteRowsResponse> {
        let (ids, tensors) = split(request.tables);
        self.worker().delete_rows(keys_of(&tensors)?, &ids[..])?;
        Ok(pb::DeleteRowsResponse {})
    }

    pub(crate) fn count_rows(
        &self,
        request: pb::CountRowsRequest,
    ) -> Answer<pb::CountRowsResponse> {
        Ok(pb::CountRowsResponse {
            rows: self.worker().count_rows(decode_key(request.key.as_ref())?)?,
        })
    }

    pub(crate) fn scan_rows(&self, request: pb::ScanRowsRequest) -> Answer<pb::ScanRowsResponse> {
        let batch =
            self.worker().scan_rows_from(decode_key(request.key.as_ref())?, request.cursor)?;
        let tensor = Some(encode_tensor(request.key, &batch.rows, request.as_values)?);
        Ok(pb::ScanRowsResponse {
            rows: Some(pb::Rows { ids: batch.ids, tensor }),
            next: batch.next,
        })
    }
}

fn keys_of(tensors: &[pb::Tensor]) -> Result<Vec<Key>> {
    tensors.iter().map(|tensor| decode_key(tensor.key.as_ref())).collect()
}

/// Separates the ids of each table from its tensor.
fn split(tables: Vec<pb::Rows>) -> (Vec<Vec<u64>>, Vec<pb::Tensor>) {
    tables.into_iter().map(|rows| (rows.ids, rows.tensor.unwrap_or_default())).unzip()
}
