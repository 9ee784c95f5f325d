# frozen_string_literal: true

# A Sinatra application, for Puma. `GET /MS` holds a mutex for so long.

require 'sinatra/base'

# Charges one card at a time.
class Checkout < Sinatra::Base
  LOCK = Mutex.new

  def call_bank(seconds) = sleep(seconds)

  def charge_card(seconds) = LOCK.synchronize { call_bank(seconds) }

  get('/:ms') { charge_card(Integer(params[:ms]) / 1000.0).to_s }
end

run Checkout
