# frozen_string_literal: true

# waits.rb: two threads compute at once, two take turns at a lock, and two await jobs that never come.

LOCK = Mutex.new
JOBS = Queue.new

def score_items
  turn = 0
  turn += 1 while turn < 100_000
end

def update_cache = LOCK.synchronize { sleep 0.05 }

def next_job = JOBS.pop

%i[score_items update_cache next_job].each do |name|
  2.times { Thread.new { loop { send(name) } } }
end
$stderr.write("started\n")
sleep
