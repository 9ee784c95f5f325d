# frozen_string_literal: true

# split.rb MODE SECONDS: spends 70% of its CPU time under `heavy` and 30% under `light`, and then sleeps for 0.3 s.

def spin(turns)
  sum = turn = 0
  sum = ((sum * 31) + turn) % 1_000_003 while (turn += 1) < turns # in spin
  sum
end

module Shop
  # Has a method of each kind.
  class Order
    def heavy(turns)
      spin(7 * turns) # in heavy
    end

    def self.light(turns)
      spin(3 * turns)
    end

    define_method(:defined) { |seconds| work(seconds) }
  end
end

def work(seconds)
  finish = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) + seconds
  while Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) < finish
    turns = rand(30_000..60_000)
    Shop::Order.new.heavy(turns) # in work
    Shop::Order.light(turns)
  end
end

def descend(depth, seconds)
  depth.zero? ? work(seconds) : { depth => 1 }.each_key { |key| descend(key - 1, seconds) }
end

def rest(seconds)
  sleep(seconds)
end

def main(mode, seconds)
  case mode
  when 'plain' then work(seconds)
  when 'block' then { seconds => 1 }.each_key { |length| Shop::Order.new.defined(length) }
  when 'threads' then Array.new(2) { Thread.new { work(seconds / 2) } }.each(&:join)
  when 'fiber' then Fiber.new { work(seconds) }.resume
  when 'fork' then Process.wait(fork { work(seconds) })
  else descend(Integer(mode), seconds)
  end
  rest(0.3)
end

# An agent on a busy host takes a moment to notice a new process.
sleep(0.3)
main(ARGV[0], Float(ARGV[1]))
