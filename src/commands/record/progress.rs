//! Shows that a long recording is under way, in whole lines, as a command's own output may come between them.

use crate::{commands::whole::Whole, output::say};
use std::{convert::Infallible, time::Duration};

const POLL: Duration = Duration::from_millis(500);
/// After the first minute.
const PAUSE_SECONDS: u64 = 60;

pub async fn show(whole: &Whole, planned: Option<Duration>) -> Infallible {
    let mut shown = 0;
    loop {
        tokio::time::sleep(POLL).await;
        let window = whole.so_far();
        let seconds = window.span.duration().as_secs_f64().round() as u64;
        if seconds >= shown + if shown < PAUSE_SECONDS { 1 } else { PAUSE_SECONDS } {
            let of = planned.map(|planned| format!(" of {}", humantime::format_duration(planned))).unwrap_or_default();
            let elapsed = humantime::format_duration(Duration::from_secs(seconds));
            say(format_args!("recorded {elapsed}{of}: {}", super::summary::totals(&window)));
            shown = seconds;
        }
    }
}
