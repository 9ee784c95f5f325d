//! Findings, each with the view that shows its evidence.

use crate::findings::{Findings, Proof};
use serde::Serialize;
use sojourn_model::ProfileKind;

#[derive(Debug, Serialize)]
struct Row {
    service: String,
    text: String,
    /// The profile type that has the evidence.
    #[serde(rename = "type")]
    kind: String,
    /// The function or the errno to look for there.
    subject: Option<String>,
    /// Whether the evidence may be among the idle waits.
    needs_idle: bool,
}

#[derive(Debug, Serialize)]
pub struct FindingsView {
    findings: Vec<Row>,
    healthy: Vec<String>,
    notes: Vec<String>,
}

impl From<Findings> for FindingsView {
    fn from(Findings { findings, healthy, mut notes }: Findings) -> Self {
        // Without any service, the profile below the findings already says why it is empty.
        if findings.is_empty() && healthy.is_empty() {
            notes.clear();
        }
        let rows = findings.into_iter().filter_map(|finding| {
            // A leaked task may wait for ever, which counts as idle.
            let needs_idle = finding.reason == "leak" && finding.proof == Some(Proof::Stacks(ProfileKind::Tasks));
            let (kind, subject) = match finding.proof? {
                Proof::Stacks(kind) => (kind.name().into(), finding.function),
                Proof::Errno(errno) => (crate::syscalls::MEASURE.into(), Some(errno)),
            };
            Some(Row { service: finding.service, text: finding.text, kind, subject, needs_idle })
        });
        Self { findings: rows.collect(), healthy, notes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{findings::Evidence, testing::profile};

    #[test]
    fn a_finding_leads_to_the_profile_that_has_its_function() {
        let time = [
            ("service_name=a reason=lock holds_up=work", "take@a.c:1", 3.0),
            ("service_name=b", "spin@b.c:1", 2.0),
            ("service_name=c reason=throttled", "crawl@c.c:1", 1.0),
        ];
        let evidence = Evidence {
            time: Some(profile(ProfileKind::Wall, &time)),
            tasks: Some(profile(
                ProfileKind::Tasks,
                &[("service_name=d reason=lock holds_up=work", "park@d.c:1", 0.5)],
            )),
            ..Evidence::default()
        };
        let view = FindingsView::from(Findings::new(&evidence));
        let leads: Vec<_> = view.findings.iter().map(|row| (&*row.kind, row.subject.as_deref().unwrap())).collect();
        assert_eq!(leads, [("offcpu", "take"), ("cpu", "spin"), ("wall", "crawl"), ("tasks", "park")]);
    }
}
