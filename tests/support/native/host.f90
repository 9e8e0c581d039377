! Uses two libraries as a simulation would, rightly and wrongly. It writes x and each result to results.bin.
program host
  use, intrinsic :: iso_fortran_env, only: int8, real32, real64
  use, intrinsic :: ieee_arithmetic, only: ieee_is_nan
  use closure
  use learner
  implicit none

  integer, parameter :: n = 150, ld = 157
  type(closure_t) :: net, mine, unopened, copy
  type(learner_t) :: trainee
  real(real32) :: x(5, n), y(4, n), other(4, n), tangent(4, n), cotangent(5, n), jacobian(5, 4, n), flipped(n, 4, 5)
  real(real32) :: wide(9, 2*n), gradient(learner_gradient_size), bias(8), one(4)
  real(real64) :: columns(ld, 5), results(ld, 4), losses(learner_loss_count), lost(learner_loss_count) = 0, steps
  integer(int8) :: buffer(learner_checkpoint_bytes)
  character(len=300) :: message, path
  integer :: i, status, rows, unit, wrong

  x = reshape([(sin(real(i)), i=1, size(x))], shape(x))
  call net%open()
  call net%verify(stat=status)
  call expect(status == 0, "verify")
  call net%predict(x, y)
  call net%jvp(x, x**2, tangent)
  call net%vjp(x, y, cotangent)
  call net%jacobian(x, jacobian)

  columns(:n, :) = transpose(x)
  results = -1
  call net%predict(columns(:n, :), results(:n, :), points_first=.true.)
  call expect(all(results(:n, :) == transpose(y)) .and. all(results(n + 1:, :) == -1), "a leading dimension")
  call net%jacobian(transpose(x), flipped, points_first=.true.)
  call expect(all(flipped == reshape(jacobian, shape(flipped), order=[3, 2, 1])), "three axes, points first")
  wide(::2, 2*n:2:-2) = x
  call net%predict(wide(::2, 2*n:2:-2), other(4:1:-1, :))
  call expect(all(other(4:1:-1, :) == y), "sections")
  call net%predict(x(:, 7), one)
  call net%predict(columns(7, :), results(1, :))
  call expect(all(one == y(:, 7)) .and. all(results(1, :) == one), "one point")
  call net%predict(x(:, :0), other(:, :0), stat=status)
  call expect(status == 0, "no points")

  !$omp parallel private(mine) num_threads(3)
  call net%share(mine)
  !$omp do schedule(dynamic)
  do i = 1, n, 6
    call mine%predict(x(:, i:i + 5), other(:, i:i + 5))
  end do
  call mine%close()
  !$omp end parallel
  call expect(all(other == y), "threads")

  wrong = 0
  !$omp parallel do private(one, status) reduction(+:wrong) num_threads(3)
  do i = 0, 199999
    call net%predict(x(:, 1 + mod(i, n)), one, stat=status)
    if (status == closure_error_busy .and. all(ieee_is_nan(one))) cycle
    if (status /= 0 .or. any(one /= y(:, 1 + mod(i, n)))) wrong = wrong + 1
  end do
  call expect(wrong == 0, "one handle in three threads")

  columns(1, :) = huge(1.0_real64)  ! overflows in single precision, with the traps on
  call net%predict(columns(1, :), results(1, :))

  call net%predict(columns, results, stat=status, errmsg=message)
  call expect(status == closure_error_shape .and. all(ieee_is_nan(results)), "the wrong layout")
  print '(a)', trim(message)
  call net%predict(x, other(:, 2:), stat=status, errmsg=message)
  print '(a)', trim(message)
  call net%predict(x(2:, :), other, stat=status, errmsg=message)
  print '(a)', trim(message)
  call net%predict(x, other, points_first=.true., stat=status, errmsg=message)
  print '(a)', trim(message)
  call unopened%predict(x, other, stat=status)
  call expect(status == closure_error_handle, "an unopened handle")
  call net%restore("absent.safetensors")  ! prints its message, and returns

  call trainee%open()
  call trainee%step(x, x(:4, :), losses)
  call trainee%gradient(x, x(:4, :), gradient, rows)
  call trainee%apply(gradient, rows)
  call trainee%step(x, other, stat=status, errmsg=message)  ! `other` is NaN, from the call that failed
  call expect(status == learner_error_not_finite, "a step that is not finite")
  print '(a)', trim(message)
  call trainee%get_state("training/step", steps)
  call expect(rows == n .and. nint(steps) == 2, "the counts")

  path = "trained.safetensors"
  call trainee%save(path)
  call trainee%save(buffer)
  call net%restore(buffer)
  call net%get_state("params/layers/0/bias", bias)
  call net%set_state("params/layers/2/kernel", spread(0*one, 2, 8))
  call net%set_state("params/layers/2/bias", real(bias(::2), real64))
  call net%predict(x(:, 1), one)
  call expect(all(one == bias(::2)), "state by name")
  call trainee%close()
  call trainee%step(x, y, lost, stat=status)
  call expect(status == learner_error_handle .and. all(ieee_is_nan(lost)), "the losses of a call that fails")
  copy = net
  call net%close()
  call net%close()
  call copy%predict(x, other, stat=status)
  call expect(status == closure_error_handle, "a copy of a closed handle")

  open (newunit=unit, file="results.bin", access="stream", status="replace")
  write (unit) x, y, tangent, cotangent, jacobian, real(losses, real32)
  close (unit)

contains

  subroutine expect(condition, what)
    logical, intent(in) :: condition
    character(len=*), intent(in) :: what
    if (condition) return
    print '(2a)', "wrong: ", what
    error stop
  end subroutine
end program
