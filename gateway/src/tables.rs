//! The requests on embedding tables and rows, as calls on the store.

use gradmill_common::Result;
use gradmill_common::table::RowInit;
use gradmill_proto::v1 as pb;
use gradmill_worker::TableOptions;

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
        let options = TableOptions::new(request.dim as usize)
            .dtype(dtype)
            .init(init, request.scale.unwrap_or(1.0))
            .seed(request.seed)
            .with(decode_options(request.options)?);
        self.worker().init_table(decode_keys(&request.keys)?, options)?;
        Ok(pb::InitTableResponse {})
    }

    pub(crate) fn pull_rows(
        &self,
        request: pb::PullRowsRequest,
        mut limit: ReplyLimit,
    ) -> Answer<pb::PullRowsResponse> {
        let (ids, tensors) = split(request.tables);
        let keys = tensors
            .iter()
            .map(|tensor| decode_key(tensor.key.as_ref()))
            .collect::<Result<Vec<_>>>()?;
        let empty = |(key, ids): (_, &Vec<u64>)| self.worker().empty_rows(key, ids.len());
        let outs = keys.iter().zip(&ids).map(empty).collect::<Result<Vec<_>>>()?;
        outs.iter().try_for_each(|out| limit.add(out.layout(), request.as_values))?;
        let dropped =
            self.transfer(request.priority, None).pull_rows(keys, &ids[..], &outs)?.dropped;
        let encode =
            |(asked, out): (pb::Tensor, _)| encode_tensor(asked.key, out, request.as_values);
        let tensors = tensors.into_iter().zip(&outs).map(encode).collect::<Result<_>>()?;
        Ok(pb::PullRowsResponse { tensors, dropped: encode_keys(dropped) })
    }

    pub(crate) fn push_rows(&self, request: pb::PushRowsRequest) -> Answer<pb::PushRowsResponse> {
        let (ids, tensors) = split(request.tables);
        let ((keys, rows), transfer) =
            (decode_tensors(&tensors)?, self.transfer(request.priority, request.weight));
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
}

fn split(tables: Vec<pb::Rows>) -> (Vec<Vec<u64>>, Vec<pb::Tensor>) {
    tables.into_iter().map(|rows| (rows.ids, rows.tensor.unwrap_or_default())).unzip()
}
