# frozen_string_literal: true

# churn.rb SECONDS: makes classes without end, and drops each after one run. Their numbers are odd under `odd`.

def run(number)
  name = format('made_%07d', number)
  source = "def #{name} = { 1 => 1 }.each_key { turn = 0; turn += 1 while turn < 20_000 }"
  made = Object.const_set(name.capitalize, Class.new)
  made.class_eval(source, "#{name}.rb")
  made.new.public_send(name)
  Object.send(:remove_const, name.capitalize)
end

def odd(number) = run(number)

warn 'started'
finish = Time.now + Float(ARGV[0])
(0..).each do |number|
  break if Time.now > finish

  number.odd? ? odd(number) : run(number)
  GC.compact if (number % 100).zero?
end
