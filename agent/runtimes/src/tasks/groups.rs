//! The tasks that wait alike: how many they are, and the time that they have waited.

use crate::stack::RuntimeStack;
use foldhash::HashMap;
use sojourn_model::{Frame, Link};
use std::{sync::Arc, time::Duration};

/// Past half of these, a new group has no span. Past all, its stack is `[lost]`.
const MAX_GROUPS: usize = 4096;
/// So many tasks must have ended at a stack, as one may be any task.
const LEAST_ENDINGS: u32 = 2;
/// They are forgotten once none has followed for so long. On a crowded host a window may have one pass, or none.
const ENDINGS_KEPT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TaskWait {
    /// For the runtime's scheduler.
    Runnable,
    /// For room in a channel.
    Sending,
    /// Only its stack tells.
    Parked,
}

#[derive(Clone)]
pub(crate) struct Waiting {
    pub stack: Arc<RuntimeStack>,
    pub wait: TaskWait,
    pub span: Option<Link>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskState {
    pub wait: TaskWait,
    pub is_long: bool,
    /// Tasks that wait at its stack soon end, as those do that serve one request.
    pub is_short_lived: bool,
}

pub struct TaskGroup {
    pub stack: Arc<RuntimeStack>,
    pub state: TaskState,
    pub span: Option<Link>,
    pub nanos: u64,
    /// How many are there now, and how many have gone on.
    pub count: u32,
    pub departures: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct GroupId(u16);

impl GroupId {
    /// For a task that doesn't wait.
    pub const NONE: Self = Self(u16::MAX);
}

struct Group {
    waiting: Waiting,
    is_long: bool,
    count: u32,
    /// Below zero if an earlier window got too much.
    nanos: i64,
    departures: u32,
    endings: u32,
}

/// Of the tasks that ended at one stack before they had waited long.
#[derive(Default)]
struct Endings {
    count: u32,
    since_last: Duration,
}

type Key = (u64, TaskWait, Option<Link>, bool);

fn key(waiting: &Waiting, is_long: bool) -> Key {
    (waiting.stack.fingerprint, waiting.wait, waiting.span, is_long)
}

#[derive(Default)]
pub(super) struct Groups {
    all: Vec<Option<Group>>,
    free: Vec<GroupId>,
    ids: HashMap<Key, GroupId>,
    /// By the stack's fingerprint.
    endings: HashMap<u64, Endings>,
    unsampled_nanos: u64,
    bytes: usize,
}

impl Groups {
    fn get(&mut self, id: GroupId) -> Option<&mut Group> {
        self.all.get_mut(usize::from(id.0))?.as_mut()
    }

    fn add_task(&mut self, mut waiting: Waiting, is_long: bool) -> GroupId {
        if self.ids.len() >= MAX_GROUPS / 2 && !self.ids.contains_key(&key(&waiting, is_long)) {
            waiting.span = None;
        }
        if self.ids.len() >= MAX_GROUPS && !self.ids.contains_key(&key(&waiting, is_long)) {
            waiting.stack = RuntimeStack::marked(Frame::LOST);
        }
        let id = *self.ids.entry(key(&waiting, is_long)).or_insert_with(|| {
            let id = self.free.pop().unwrap_or(GroupId(self.all.len() as u16));
            self.all.resize_with(self.all.len().max(usize::from(id.0) + 1), || None);
            self.bytes += waiting.stack.weight();
            self.all[usize::from(id.0)] =
                Some(Group { waiting, is_long, count: 0, nanos: 0, departures: 0, endings: 0 });
            id
        });
        self.get(id).into_iter().for_each(|group| group.count += 1);
        id
    }

    pub fn enter(&mut self, waiting: Option<Waiting>) -> GroupId {
        waiting.map_or(GroupId::NONE, |waiting| self.add_task(waiting, false))
    }

    pub fn leave(&mut self, id: GroupId, has_ended: bool) {
        if let Some(group) = self.get(id) {
            group.count -= 1;
            group.departures += 1;
            group.endings += u32::from(has_ended && !group.is_long);
        }
    }

    /// Moves one task to the group of those that have waited long.
    pub fn lengthen(&mut self, id: GroupId) -> GroupId {
        let Some(group) = self.get(id).filter(|group| !group.is_long) else { return id };
        group.count -= 1;
        let waiting = group.waiting.clone();
        self.add_task(waiting, true)
    }

    pub fn count(&mut self, id: GroupId) -> Option<u32> {
        self.get(id).map(|group| group.count)
    }

    pub fn transfer(&mut self, from: GroupId, to: GroupId, time: Duration) {
        for (id, sign) in [(from, -1), (to, 1)] {
            self.get(id).into_iter().for_each(|group| group.nanos += sign * time.as_nanos() as i64);
        }
    }

    /// Every task has waited for `step` where it is, and so many more that weren't looked at.
    pub fn advance(&mut self, step: Duration, unsampled: usize) {
        self.endings.values_mut().for_each(|it| it.since_last += step);
        let step = step.as_nanos() as i64;
        self.all.iter_mut().flatten().for_each(|it| it.nanos = it.nanos.saturating_add(step * i64::from(it.count)));
        self.unsampled_nanos = self.unsampled_nanos.saturating_add((step as u64).saturating_mul(unsampled as u64));
    }

    fn remember_endings(&mut self) {
        let is_full = self.endings.len() >= MAX_GROUPS;
        self.endings.retain(|_, it| it.since_last < ENDINGS_KEPT && !is_full);
        for group in self.all.iter().flatten().filter(|it| it.endings > 0) {
            let known = self.endings.entry(group.waiting.stack.fingerprint).or_default();
            *known = Endings { count: known.count.saturating_add(group.endings), since_last: Duration::ZERO };
        }
    }

    pub fn take(&mut self) -> Vec<TaskGroup> {
        self.remember_endings();
        let mut taken = Vec::with_capacity(self.ids.len() + 1);
        for (id, place) in (0..).map(GroupId).zip(&mut self.all) {
            let Some(group) = place else { continue };
            let Waiting { stack, wait, span } = group.waiting.clone();
            let state = TaskState {
                wait,
                is_long: group.is_long,
                is_short_lived: self.endings.get(&stack.fingerprint).is_some_and(|it| it.count >= LEAST_ENDINGS),
            };
            taken.push(TaskGroup {
                stack,
                state,
                span,
                nanos: group.nanos.max(0) as u64,
                count: group.count,
                departures: group.departures,
            });
            (group.nanos, group.departures, group.endings) = (group.nanos.min(0), 0, 0);
            if let Some(group) = place.take_if(|group| group.count == 0) {
                self.bytes -= group.waiting.stack.weight();
                self.ids.remove(&key(&group.waiting, group.is_long));
                self.free.push(id);
            }
        }
        if let nanos @ 1.. = std::mem::take(&mut self.unsampled_nanos) {
            let state = TaskState { wait: TaskWait::Parked, is_long: false, is_short_lived: false };
            taken.push(TaskGroup {
                stack: RuntimeStack::marked(Frame::UNSAMPLED),
                state,
                span: None,
                nanos,
                count: 0,
                departures: 0,
            });
        }
        taken
    }

    pub fn weight(&self) -> usize {
        self.bytes
            + self.all.capacity() * (size_of::<Group>() + size_of::<Key>())
            + self.endings.capacity() * size_of::<(u64, Endings)>()
    }
}
