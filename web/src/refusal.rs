//! Why a request gets no answer, in words for the person who sent it.

use axum::http::StatusCode;
use sojourn_exporters::FileError;

pub(crate) type Refusal = (StatusCode, String);

pub(crate) fn refuse<E: ToString>(status: StatusCode) -> impl Fn(E) -> Refusal {
    move |error| (status, error.to_string() + "\n")
}

pub(crate) fn bad(error: impl ToString) -> Refusal {
    refuse(StatusCode::BAD_REQUEST)(error)
}

pub(crate) fn failed(error: impl ToString) -> Refusal {
    refuse(StatusCode::INTERNAL_SERVER_ERROR)(error)
}

pub(crate) fn unreadable(error: FileError) -> Refusal {
    if let FileError::TooManyStacks(_) | FileError::TooLarge(_) = error { bad(error) } else { failed(error) }
}
