//! One unary gRPC call whose message is encoded already, and the class of its status.

use super::answer::{Class, Reply};
use crate::http;
use http_body_util::{BodyExt, Limited};
use reqwest::{RequestBuilder, Response};
use std::time::Duration;
use tonic::{Code, Status};
use tonic_types::StatusExt;

/// A flag for compression, and the length.
const PREFIX: usize = 5;

pub fn request(builder: RequestBuilder, message: &[u8], is_gzipped: bool, timeout: Duration) -> RequestBuilder {
    let builder = builder
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header("grpc-timeout", format!("{}m", timeout.as_millis()))
        .body([&[is_gzipped.into()][..], &(message.len() as u32).to_be_bytes(), message].concat());
    if is_gzipped { builder.header("grpc-encoding", "gzip") } else { builder }
}

/// Fails if the answer broke off before its status.
pub async fn answer(response: Response, limit: usize) -> Result<Reply, String> {
    let (head, body) = ::http::Response::from(response).into_parts();
    let (status, body) = match Status::from_header_map(&head.headers) {
        Some(status) => (status, Vec::new()),
        None => {
            let whole = Limited::new(body, limit).collect().await.map_err(|error| http::innermost(&*error))?;
            let status = whole.trailers().and_then(Status::from_header_map).ok_or("the response has no gRPC status")?;
            (status, whole.to_bytes().into())
        }
    };
    let after = status.get_details_retry_info().map(|info| info.retry_delay.unwrap_or_default());
    let class = match status.code() {
        Code::Ok => Class::Success,
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss
        | Code::ResourceExhausted => Class::Unavailable,
        Code::InvalidArgument => Class::BadContent,
        Code::Unimplemented | Code::NotFound => Class::NotFound,
        Code::Unauthenticated | Code::PermissionDenied => Class::Denied,
        Code::Unknown | Code::Internal | Code::FailedPrecondition | Code::AlreadyExists => Class::ServerError,
    };
    // A server may compress its answer as we did the request.
    let message = body.split_at_checked(PREFIX).and_then(|(prefix, message)| match prefix[0] {
        0 => Some(message.into()),
        _ => crate::gunzip(message, limit),
    });
    Ok(Reply {
        class,
        code: format!("{:?}", status.code()),
        may_be_too_large: status.code() == Code::ResourceExhausted,
        after: after.filter(|after| !after.is_zero()),
        body: if class == Class::Success { message.unwrap_or_default() } else { status.message().into() },
    })
}
