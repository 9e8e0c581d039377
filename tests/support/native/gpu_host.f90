! Uses two libraries on device pointers, as inside host_data, and compares them with their CPU code: gpu_host MAKER.
! Fortran never reads or writes an array whose name ends in _there, and would fault if it did.
program gpu_host
  use, intrinsic :: iso_c_binding
  use, intrinsic :: ieee_arithmetic, only: ieee_is_nan
  use closure
  use learner
  implicit none

  interface
    subroutine device_start(maker) bind(c)
      import
      character(kind=c_char), intent(in) :: maker(*)
    end subroutine
    type(c_ptr) function device_new(bytes) bind(c)
      import
      integer(c_size_t), value :: bytes
    end function
    type(c_ptr) function device_stream() bind(c)
      import
    end function
    subroutine device_begin_capture(stream) bind(c)
      import
      type(c_ptr), value :: stream
    end subroutine
    type(c_ptr) function device_end_capture(stream) bind(c)
      import
      type(c_ptr), value :: stream
    end function
    subroutine device_replay(graph, stream) bind(c)
      import
      type(c_ptr), value :: graph, stream
    end subroutine
    subroutine device_put(to, from, bytes) bind(c)
      import
      type(c_ptr), value :: to, from
      integer(c_size_t), value :: bytes
    end subroutine
    subroutine device_get(to, from, bytes) bind(c)
      import
      type(c_ptr), value :: to, from
      integer(c_size_t), value :: bytes
    end subroutine
  end interface

  integer, parameter :: n = 150, ld = 157
  type(closure_t) :: cpu, net, unopened
  type(learner_t) :: trainee, twin
  real(c_float), target :: x(5, n), y(4, n), found(4, n), jacobian(5, 4, n), flipped(n, 4, 5), bias(8)
  real(c_double), target :: columns(ld, 5), results(ld, 4)
  real(c_float), pointer, contiguous :: x_there(:, :), y_there(:, :), x_field(:, :, :, :), y_field(:, :, :, :)
  real(c_float), pointer :: flipped_there(:, :, :), gradient_there(:)
  real(c_double), pointer :: columns_there(:, :), results_there(:, :)
  real(c_double) :: ours(learner_loss_count), theirs(learner_loss_count)
  type(c_ptr) :: stream
  character(len=300) :: maker, message
  integer :: i, status, rows

  call get_command_argument(1, maker)
  call device_start(trim(maker)//c_null_char)
  x = reshape([(sin(real(i)), i=1, size(x))], shape(x))
  columns = 0
  columns(:n, :) = transpose(x)
  results = -1
  call c_f_pointer(copy_of(c_loc(x), c_sizeof(x)), x_there, shape(x))
  call c_f_pointer(copy_of(c_loc(columns), c_sizeof(columns)), columns_there, shape(columns))
  call c_f_pointer(copy_of(c_loc(results), c_sizeof(results)), results_there, shape(results))
  call c_f_pointer(device_new(c_sizeof(y)), y_there, shape(y))
  call c_f_pointer(device_new(c_sizeof(flipped)), flipped_there, shape(flipped))
  call c_f_pointer(device_new(4_c_size_t*learner_gradient_size), gradient_there, [learner_gradient_size])

  call cpu%open()
  call cpu%predict(x, y)
  call cpu%jacobian(x, jacobian)
  call net%open(device=maker)
  call net%verify(stat=status)
  call expect(status == 0, "verify")

  stream = device_stream()
  call net%set_stream(stream)
  call device_begin_capture(stream)
  call net%predict(x_there, y_there)
  call net%predict(x, y_there, stat=status)
  call device_replay(device_end_capture(stream), stream)
  call fetch()
  call expect(status == closure_error_capture .and. all(abs(found - y) < 1e-5), "a graph, and a call that it cannot hold")
  call net%set_stream(0_c_intptr_t)
  call net%predict(x_there(:, n:1:-1), y_there(4:1:-1, :))
  call fetch()
  call expect(all(abs(found(4:1:-1, n:1:-1) - y) < 1e-5), "sections")
  x_field(1:5, 1:10, 1:5, 1:3) => x_there
  y_field(1:4, 1:10, 1:5, 1:3) => y_there
  call net%predict(x_field(:, 2:9, 2:4, :), y_field(:, 2:9, 2:4, :))
  call fetch()
  call expect(count(all(abs(found - y) < 1e-5, 1)) == 8*3*3 .and. all(abs(found(:, 12) - y(:, 12)) < 1e-5), "a field")
  call net%predict(x_field(:, 2:9, 2:4, :), y_field(:, 2:8, 2:4, :), stat=status)
  call fetch()
  call expect(status == closure_error_shape .and. count(ieee_is_nan(found)) == 4*7*3*3, "a field of NaN")
  call net%predict(x_there(:, 7), y_there(:, 2))
  call fetch()
  call expect(all(abs(found(:, 2) - y(:, 7)) < 1e-5), "one point")
  call net%predict(columns_there(:n, :), results_there(:n, :), points_first=.true.)
  call fetch()
  call expect(all(abs(results(:n, :) - transpose(y)) < 1e-5) .and. all(results(n + 1:, :) == -1), "a leading dimension")
  call net%jacobian(transpose(x), flipped_there, points_first=.true.)
  call device_get(c_loc(flipped), c_loc(flipped_there), c_sizeof(flipped))
  call expect(all(abs(flipped - reshape(jacobian, shape(flipped), order=[3, 2, 1])) < 1e-5), "three axes, from the host")
  call net%predict(x_there(:, :0), y_there(:, :0), stat=status)
  call expect(status == 0, "no points")

  call net%predict(columns_there, results_there(:n, :), stat=status)
  call fetch()
  call expect(status == closure_error_shape .and. all(ieee_is_nan(results(:n, :))), "NaN on the device")
  call expect(all(results(n + 1:, :) == -1), "and only in the section")
  call net%predict(x(2:, :), found, stat=status)
  call expect(status == closure_error_shape .and. all(ieee_is_nan(found)), "NaN on the host")
  call unopened%open(device="cuda:99", stat=status, errmsg=message)
  call expect(status /= 0 .and. len_trim(message) > 40, "a GPU that is not there")
  call unopened%predict(x_there, y_there, stat=status)
  call expect(status == closure_error_handle, "device arrays with no handle")
  call unopened%predict(x, y, stat=status)
  call expect(all(ieee_is_nan(y)), "the host's arrays with no handle")

  call trainee%open(device=maker)
  call twin%open(device="cpu")
  do i = 1, 3
    call trainee%gradient(x_there, x_there(:4, :), gradient_there, rows)
    call trainee%apply(gradient_there, rows)
    call trainee%step(x_there, x_there(:4, :), ours)
    call twin%step(x, x(:4, :))
    call twin%step(x, x(:4, :), theirs)
    call expect(rows == n .and. all(abs(ours/theirs - 1) < 1e-4), "training")
  end do
  call trainee%save("trained.safetensors")
  call net%restore("trained.safetensors")
  call net%get_state("params/layers/0/bias", y_there(:, :2))
  call twin%get_state("params/layers/0/bias", bias)
  call fetch()
  call expect(all(abs(reshape(found(:, :2), [8]) - bias) < 1e-4), "state on the device")
  call net%set_state("params/layers/0/bias", y_there(:2, :4), stat=status, errmsg=message)
  call expect(status == closure_error_argument .and. index(message, "contiguous") > 0, "state with gaps on the device")
  call net%get_state("no such name", y_there, stat=status)
  call fetch()
  call expect(status == closure_error_name .and. all(ieee_is_nan(found)), "a name that is not there")
  call trainee%step(x_there, y_there, ours, stat=status)
  call expect(status == learner_error_not_finite .and. all(ieee_is_nan(ours)), "a step that is not finite")
  call trainee%close()
  call net%close()

contains

  type(c_ptr) function copy_of(start, bytes)
    type(c_ptr), intent(in) :: start
    integer(c_size_t), intent(in) :: bytes
    copy_of = device_new(bytes)
    call device_put(copy_of, start, bytes)
  end function

  subroutine fetch()
    call net%wait()
    call device_get(c_loc(found), c_loc(y_there), c_sizeof(found))
    call device_get(c_loc(results), c_loc(results_there), c_sizeof(results))
  end subroutine

  subroutine expect(condition, what)
    logical, intent(in) :: condition
    character(len=*), intent(in) :: what
    if (condition) return
    print '(2a)', "wrong: ", what
    error stop
  end subroutine
end program
