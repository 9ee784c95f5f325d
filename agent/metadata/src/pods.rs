//! The node's pods as far as they are known, and when to stop waiting for one that isn't.

use crate::pod::{Keys, Pod};
use crate::{Data, LOOKUP_TIMEOUT, Lookup, WINDOWS_KEPT, wire::Object};
use foldhash::HashMap;
use sojourn_config::{Consent, Kubernetes};
use sojourn_model::{Labels, State, Status};
use sojourn_process::Placement;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Notify;

const NAME: &str = "kubernetes";
/// A deleted pod is kept this long after it was last asked for, and for as many windows as all else.
const LINGER: Duration = Duration::from_secs(600);
const MAX_DELETED: usize = 2000;
/// Of one pod, counting earlier runs.
const MAX_CONTAINERS: usize = 64;
/// A first status is sure to come, and after an outage it is slow to. So is a static pod's mirror.
const FIRST_STATUS_FACTOR: u32 = 8;

/// A moment, and the window that it lay in.
#[derive(Clone, Copy)]
struct When(Instant, u64);

struct Known {
    pod: Pod,
    /// When it was deleted, or asked for since.
    deleted: Option<When>,
}

struct PendingLookup {
    since: Instant,
    window: u64,
    knows_pod: bool,
    /// Its data went on without the answer.
    is_given_up: bool,
}

enum Link {
    Starting,
    Up(Instant),
    Down(Status),
}

pub struct Pods {
    settings: Kubernetes,
    needs_all: bool,
    pub keys: Keys,
    /// By what their cgroups are named after.
    known: HashMap<String, Known>,
    /// By the container's id, or else the pod's.
    pending_lookups: HashMap<Arc<str>, PendingLookup>,
    link: Link,
    window: u64,
    has_revised: bool,
    /// It differs from what was last saved.
    pub is_dirty: bool,
    /// When the last whole list was asked for.
    pub listed_at: Option<Instant>,
    /// Has the watch list the pods again. A watch that is silent may be dead, so only a list shows that a pod is absent.
    pub list_request: Arc<Notify>,
}

impl Pods {
    pub fn new(settings: Kubernetes, needs_all: bool) -> Self {
        let (known, pending_lookups, window, has_revised, is_dirty, listed_at, list_request) = Default::default();
        let (keys, link) = (Keys::of(&settings), Link::Starting);
        Self {
            settings,
            needs_all,
            keys,
            known,
            pending_lookups,
            link,
            window,
            has_revised,
            is_dirty,
            listed_at,
            list_request,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = (&String, &Pod)> {
        self.known.iter().map(|(key, known)| (key, &known.pod))
    }

    pub fn take(&mut self, object: &Object) {
        self.update(object.metadata.key(), object.to_pod(&self.keys));
    }

    pub fn update(&mut self, key: &str, mut pod: Pod) {
        let mut old = self.known.remove(key).map(|known| known.pod);
        if let Some(old) = &mut old {
            // One of several API servers may lag behind another.
            if old.has_opted_out() && pod.version < old.version {
                pod.clone_from(old);
            }
            old.version = pod.version;
            // A status tells of two runs at most. One that we know keeps the image that it had then.
            pod.containers.retain(|new| old.container(&new.id).is_none());
            pod.containers.extend_from_slice(&old.containers);
            self.has_revised |=
                (&pod.labels, &pod.annotations, &pod.owners) != (&old.labels, &old.annotations, &old.owners);
        }
        pod.containers.truncate(MAX_CONTAINERS);
        for id in pod.containers.iter().map(|container| &*container.id) {
            self.has_revised |= self.pending_lookups.remove(id).is_some_and(|lookup| lookup.is_given_up);
        }
        self.is_dirty |= old.as_ref() != Some(&pod);
        self.known.insert(key.into(), Known { pod, deleted: None });
    }

    pub fn delete(&mut self, key: &str, now: Instant) {
        self.known.get_mut(key).into_iter().for_each(|known| known.deleted = Some(When(now, self.window)));
    }

    /// Those that the list leaves out are deleted.
    pub fn start_list(&mut self, now: Instant) {
        for known in self.known.values_mut() {
            known.deleted.get_or_insert(When(now, self.window));
        }
    }

    pub fn connect(&mut self, now: Instant) {
        if !matches!(self.link, Link::Up(_)) {
            self.link = Link::Up(now);
            tracing::info!("{}", self.status());
        }
    }

    pub fn disconnect(&mut self, cause: &str, cure: &str) {
        let effect = if self.may_go_unasked() {
            "new pods lack their Kubernetes labels"
        } else {
            "the data of new pods stays on this node for now"
        };
        let status =
            Status::new(NAME, State::Failed, format!("cannot watch the pods, so {effect}: {cause}")).with_cure(cure);
        if !matches!(&self.link, Link::Down(last) if last.cure == status.cure) {
            tracing::warn!("{status}");
        }
        self.link = Link::Down(status);
    }

    pub fn status(&self) -> Status {
        let node = self.settings.node_name.as_deref().unwrap_or_default();
        match &self.link {
            Link::Starting => Status::new(NAME, State::Degraded, "the API server has not answered yet"),
            Link::Up(_) => Status::new(NAME, State::Ok, format!("watching the pods of the node {node}")),
            Link::Down(status) => status.clone(),
        }
    }

    fn is_strict(&self) -> bool {
        self.needs_all || self.settings.selects()
    }

    /// Whether no pod can have opted out, or be left out by a selection.
    fn may_go_unasked(&self) -> bool {
        !self.is_strict() && self.settings.consent == Consent::Ignore
    }

    /// Whether the API server has no pod for a process that runs, and has been waited for `since` then.
    fn is_absent(&self, since: Instant, now: Instant, timeout: Duration) -> bool {
        let Link::Up(up_since) = self.link else { return false };
        let is_confirmed = self.listed_at >= Some(since);
        if !is_confirmed && now.saturating_duration_since(since) >= LOOKUP_TIMEOUT / 3 {
            self.list_request.notify_one();
        }
        is_confirmed && !timeout.is_zero() && now.saturating_duration_since(since.max(up_since)) >= timeout
    }

    /// `None` for a process outside any pod.
    pub fn ask(&mut self, place: &Placement, data: Data, now: Instant, timeout: Duration) -> Option<Lookup> {
        // A cluster inside one of our pods has pods of its own, which are that pod's work.
        let outer =
            place.outer.as_deref().filter(|_| place.pod_uid.as_ref().is_none_or(|it| !self.known.contains_key(&**it)));
        let Placement { pod_uid, container_id, .. } = outer.unwrap_or(place);
        let key = match (pod_uid, container_id) {
            (Some(uid), _) => uid.clone(),
            // From inside a cgroup namespace, the path may have lost its pod.
            (None, Some(id)) => self.all().find(|(_, pod)| pod.container(id).is_some())?.0.as_str().into(),
            (None, None) => return None,
        };
        let has_heard_all = matches!(self.link, Link::Up(since) if now.saturating_duration_since(since) >= timeout);
        let (is_strict, may_go_unasked) = (self.is_strict(), self.may_go_unasked());
        let (without_answer, may_go_without) = match self.known.get_mut(&*key) {
            Some(Known { pod, deleted }) => {
                *deleted = deleted.and(Some(When(now, self.window)));
                if !pod.is_wanted(&self.settings) {
                    return Some(Lookup::Unwanted);
                }
                let container = container_id.as_ref().map(|id| pod.container(id));
                let labels = pod.our_labels(container.flatten(), &self.settings);
                if !matches!(container, Some(None)) {
                    return Some(Lookup::Labels(labels));
                }
                (labels, !self.needs_all || (has_heard_all && !timeout.is_zero()))
            }
            None if may_go_unasked => (Labels::default(), true),
            // One that came and went during an outage is in no list either, and may have opted out.
            None if is_strict || data == Data::Held => (Labels::default(), false),
            None => {
                let timeout = timeout * if key.contains('-') { 1 } else { FIRST_STATUS_FACTOR };
                let lookup = self.pending_lookups.get(container_id.as_ref().unwrap_or(&key));
                (Labels::default(), lookup.is_some_and(|lookup| self.is_absent(lookup.since, now, timeout)))
            }
        };
        let pod = self.known.get(&*key).map(|known| &known.pod);
        let (knows_pod, lacks_status) = (pod.is_some(), pod.is_some_and(|pod| pod.containers.is_empty()));
        let timeout = timeout * if lacks_status { FIRST_STATUS_FACTOR } else { 1 };
        let lookup = self.pending_lookups.entry(container_id.clone().unwrap_or(key));
        let lookup = lookup.or_insert(PendingLookup { since: now, window: 0, knows_pod, is_given_up: false });
        // A pod that comes late is followed by its status.
        if knows_pod && !lookup.knows_pod {
            (lookup.since, lookup.knows_pod) = (now, true);
        }
        lookup.window = self.window;
        lookup.is_given_up |= may_go_without && now.saturating_duration_since(lookup.since) >= timeout;
        Some(if lookup.is_given_up { Lookup::Labels(without_answer) } else { Lookup::Pending })
    }

    /// Gives whether any earlier answer may have become wrong.
    pub fn end_window(&mut self, now: Instant) -> bool {
        self.window += 1;
        self.pending_lookups.retain(|_, lookup| lookup.window + WINDOWS_KEPT > self.window);
        let mut times: Vec<_> = self.known.values().filter_map(|known| Some(known.deleted?.0)).collect();
        times.sort_unstable_by(|a, b| b.cmp(a));
        // While the watch is down, nothing could bring back a pod that was wrongly taken for deleted. So only their
        // number is limited then, as lists may go on bringing new ones.
        let is_down = !matches!(self.link, Link::Up(_));
        let is_kept = |When(time, window)| {
            let is_recent = now.saturating_duration_since(time) < LINGER || window + WINDOWS_KEPT > self.window;
            // A list that broke off leaves all with one time, and they stay together.
            (is_recent || is_down) && times.get(MAX_DELETED - 1).is_none_or(|&oldest| time >= oldest)
        };
        self.is_dirty |= self.known.extract_if(|_, known| !known.deleted.is_none_or(is_kept)).count() > 0;
        std::mem::take(&mut self.has_revised)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::Container;
    use sojourn_model::labels;

    fn pod(ids: &[&str]) -> Pod {
        let containers = ids.iter().map(|&id| Container { id: id.into(), name: "main".into(), image: "web".into() });
        Pod { name: "web".into(), namespace: "shop".into(), containers: containers.collect(), ..Pod::default() }
    }

    fn place(pod: &str, id: &str) -> Placement {
        Placement { pod_uid: Some(pod.into()), container_id: Some(id.into()), ..Default::default() }
    }

    fn ask(pods: &mut Pods, place: &Placement, now: Instant) -> String {
        match pods.ask(place, Data::Fresh, now, LOOKUP_TIMEOUT).unwrap() {
            Lookup::Labels(all) => [labels::POD, labels::POD_CONTAINER].map(|it| all.get(it).unwrap_or("-")).join(" "),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn a_pod_that_may_have_opted_out_goes_nameless_only_if_it_runs_and_a_new_list_lacks_it() {
        let (mut pods, start) = (Pods::new(Kubernetes::default(), false), Instant::now());
        let [running, ended, fixed] = [place("a-b", "a"), place("c-d", "c"), place("hash", "e")];
        let answers = |pods: &mut Pods, now| {
            let of_ended = format!("{:?}", pods.ask(&ended, Data::Held, now, LOOKUP_TIMEOUT).unwrap());
            [ask(pods, &running, now), of_ended, ask(pods, &fixed, now)]
        };
        answers(&mut pods, start);
        let back = start + LINGER;
        assert_eq!(answers(&mut pods, back), ["Pending"; 3]);
        pods.connect(back);
        assert_eq!(answers(&mut pods, back + LOOKUP_TIMEOUT), ["Pending"; 3]);
        assert!(futures_util::FutureExt::now_or_never(pods.list_request.notified()).is_some());
        pods.listed_at = Some(back + LOOKUP_TIMEOUT);
        assert_eq!(answers(&mut pods, back + LOOKUP_TIMEOUT), ["- -", "Pending", "Pending"]);
        assert_eq!(answers(&mut pods, back + LINGER), ["- -", "Pending", "- -"]);
    }

    #[test]
    fn where_no_pod_can_opt_out_an_answer_is_awaited_for_a_while() {
        let settings = Kubernetes { consent: Consent::Ignore, ..Default::default() };
        let (mut pods, start) = (Pods::new(settings, false), Instant::now());
        pods.update("p", pod(&[]));
        let places = [place("p", "first"), place("p", "sandbox"), place("stranger", "other")];
        assert_eq!(places.each_ref().map(|place| ask(&mut pods, place, start)), ["Pending"; 3]);
        pods.update("p", pod(&["first"]));
        pods.update("p", pod(&["third", "second"]));
        assert_eq!(places.map(|place| ask(&mut pods, &place, start + LOOKUP_TIMEOUT)), ["web main", "web -", "- -"]);
        assert!(!pods.end_window(start));
        pods.update("stranger", pod(&["other"]));
        assert!(pods.end_window(start));
    }

    #[test]
    fn a_selection_never_guesses_a_pod_nor_a_rule_a_container() {
        let (start, settings) = (Instant::now(), Kubernetes { namespaces: vec!["shop".into()], ..Default::default() });
        for (needs_all, while_down) in [(false, "web -"), (true, "Pending")] {
            let mut pods = Pods::new(settings.clone(), needs_all);
            pods.update("p", pod(&[]));
            let both = |pods: &mut Pods, now| [place("p", "a"), place("q", "b")].map(|place| ask(pods, &place, now));
            both(&mut pods, start);
            assert_eq!(both(&mut pods, start + LINGER), [while_down, "Pending"]);
            pods.connect(start + LINGER);
            assert_eq!(both(&mut pods, start + LINGER + LOOKUP_TIMEOUT), ["web -", "Pending"]);
            pods.update("q", pod(&[]));
            for (waited, expected) in
                [(1, "Pending"), (FIRST_STATUS_FACTOR, "Pending"), (FIRST_STATUS_FACTOR + 1, "web -")]
            {
                assert_eq!(both(&mut pods, start + LINGER + LOOKUP_TIMEOUT * waited)[1], expected);
            }
        }
    }

    #[test]
    fn only_a_newer_version_ends_an_opt_out() {
        let (mut pods, annotations) =
            (Pods::new(Kubernetes::default(), false), [("sojourn/profile".into(), "no".into())]);
        pods.update("p", Pod { version: 5, annotations: annotations.into(), ..pod(&["a"]) });
        for (version, expected) in [(4, "Unwanted"), (6, "web main")] {
            pods.update("p", Pod { version, ..pod(&["a"]) });
            assert_eq!(ask(&mut pods, &place("p", "a"), Instant::now()), expected);
        }
    }

    #[test]
    fn a_pod_is_found_from_a_nested_cluster_and_by_its_container_alone() {
        let (mut pods, now) = (Pods::new(Kubernetes::default(), false), Instant::now());
        pods.update("p", pod(&["a"]));
        let nested = Placement { outer: Some(place("p", "a").into()), ..place("inner", "b") };
        assert_eq!(ask(&mut pods, &nested, now), "web main");
        assert_eq!(ask(&mut pods, &Placement { pod_uid: None, ..place("", "a") }, now), "web main");
        assert_eq!(pods.ask(&Placement { pod_uid: None, ..place("", "b") }, Data::Fresh, now, LOOKUP_TIMEOUT), None);
    }

    #[test]
    fn a_pod_that_a_new_list_leaves_out_goes_once_nothing_asks_for_it() {
        let (mut pods, start) = (Pods::new(Kubernetes::default(), false), Instant::now());
        ["listed", "asked", "gone"].into_iter().for_each(|key| pods.update(key, pod(&["a"])));
        pods.start_list(start);
        pods.connect(start);
        pods.update("listed", pod(&["a"]));
        for _ in 0..WINDOWS_KEPT {
            ask(&mut pods, &place("asked", "a"), start + LINGER);
            pods.end_window(start + LINGER);
        }
        assert_eq!(["listed", "asked", "gone"].map(|key| pods.known.contains_key(key)), [true, true, false]);
    }

    #[test]
    fn lists_without_a_watch_keep_a_limited_number_of_deleted_pods() {
        let (mut pods, start, count) = (Pods::new(Kubernetes::default(), false), Instant::now(), MAX_DELETED + 10);
        (0..count).for_each(|nth| pods.update(&format!("old {nth}"), pod(&[])));
        pods.start_list(start);
        for _ in 0..WINDOWS_KEPT {
            pods.end_window(start + LINGER);
        }
        assert_eq!(pods.known.len(), count);
        (0..MAX_DELETED).for_each(|nth| pods.update(&format!("new {nth}"), pod(&[])));
        pods.start_list(start + LINGER);
        pods.end_window(start + LINGER);
        assert_eq!(pods.known.len(), MAX_DELETED);
        assert!(pods.known.keys().all(|key| key.starts_with("new")));
    }
}
